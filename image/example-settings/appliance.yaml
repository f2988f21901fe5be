# Bundles must name this fleet.
fleet: prod
# Raise it with each change.
version: 1

# Who may read status and logs, take backups and deliver signed bundles.
operators:
  - THE-OPERATORS-IDENTITY

# Any `threshold` of these age or SSH keys can recover the key store, and unlock the disk.
recovery:
  threshold: 2
  custodians:
    - age1FIRST
    - age1SECOND
    - age1THIRD

# Whatever is not listed is dropped, except DHCP, DNS, NTP, neighbour discovery and incoming pings.
firewall:
  # Port 7373
  clients: [10.0.0.0/8]
  # Port 7374
  operators: [10.0.0.0/8]
  # TCP to HSMs, etcd and the artifact store, such as {to: 10.0.5.7, port: 1792}
  outbound: []

# New settings are undone unless an operator reaches the appliance within this time.
confirm_within: 2m
