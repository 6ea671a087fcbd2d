# Lets a model server finish its requests before Kubernetes stops it:
#   kubectl patch deployment vllm --patch-file config/model-server/drain-patch.yaml
# Set the container's name and port, and a grace period above your longest response.
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 300
      containers:
        - name: vllm
          lifecycle:
            preStop:
              exec:
                command:
                  - python3
                  - -c
                  - |
                    import re, sys, time, urllib.request

                    url, settle_s = sys.argv[1], float(sys.argv[2])
                    load = re.compile(r"^\w+[:_]num_(?:requests_(?:running|waiting)|(?:running|queue)_reqs)\b.* (\S+)$", re.M)
                    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                    idle_since = time.monotonic()
                    # The picker needs a moment to see that the pod is going, so the engine must stay idle for a while.
                    while time.monotonic() - idle_since < settle_s:
                        time.sleep(settle_s / 10)
                        if any(map(float, load.findall(direct.open(url, timeout=30).read().decode()))):
                            idle_since = time.monotonic()
                  # The metrics page of vLLM or SGLang, and the seconds for which it must be idle.
                  - http://127.0.0.1:8000/metrics
                  - "5"
