extends: base/near_onpolicy.yaml
algorithm: {name: entropy_bottom}
