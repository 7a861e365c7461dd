extends: base/near_onpolicy.yaml
algorithm: {name: acpo}
