# GIE's key. llm-d's are llm-d-router-gateway and llm-d-router-standalone.
selector: inferencepool
proxy: false
