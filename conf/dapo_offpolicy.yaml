extends: base/offpolicy.yaml
algorithm: {name: dapo}
