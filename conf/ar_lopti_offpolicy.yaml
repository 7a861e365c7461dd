extends: base/offpolicy.yaml
algorithm: {name: ar_lopti}
