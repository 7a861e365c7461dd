extends: base/offpolicy.yaml
algorithm: {name: entropy_bottom}
