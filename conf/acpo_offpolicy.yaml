extends: base/offpolicy.yaml
algorithm: {name: acpo}
