fleet: prod
version: 41
created_at: 2027-01-02
author: Ann Lee
ticket: "SEC-1041"
root: abababababababababababababababababababababababababababababababab
framework_refs: [CC6.1]
purge: [69ad589c7518dc50ff663f9e77fc863c]
unblock:
  - identity: 87428fc522803d31065e7bce3cf03fe475096631e5e07bbd7a0fde60c4cf25c7
    block: 5d1e0c7a92b4f368
