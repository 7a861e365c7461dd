extends: base/near_onpolicy.yaml
algorithm: {name: ar_lopti}
