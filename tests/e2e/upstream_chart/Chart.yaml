apiVersion: v2
name: upstream
description: Stands in for GIE's and llm-d's charts, with their object names, selectors and rollout strategy
version: 0.0.0
