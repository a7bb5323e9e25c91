apiVersion: v2
name: jobfence
description: A DRA driver that gives pods fenced GPU shares and MIG slices
version: 0.1.0
kubeVersion: ">=1.34.0-0"
