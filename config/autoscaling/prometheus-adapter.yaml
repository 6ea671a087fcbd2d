# Values for the prometheus-adapter chart, which serve the metric that hpa.yaml asks for.
rules:
  external:
    - seriesQuery: epp_needed_replicas{namespace!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
      # Each picker reports its own part.
      metricsQuery: sum by (name) (<<.Series>>{<<.LabelMatchers>>})
