apiVersion: v2
name: kesbox
description: A fleet of kesbox key servers on etcd and a PKCS#11 HSM
version: 0.1.0
# For sidecars, and for a pause before stopping that needs no shell.
kubeVersion: ">=1.30.0-0"
