extends: base/offpolicy.yaml
algorithm: {name: cispo}
