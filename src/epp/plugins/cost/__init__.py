"""The default policy: send each request to the endpoint where it costs the fewest seconds.

The engine
    A model server does two kinds of work:

    prefill   The prompt's tokens that are not in the prefix cache. It decides the time to first token (TTFT).
    decode    One step for each token of the answer. A step takes longer with more sequences, and with
              longer contexts.

    It runs only so many sequences at once, and only what fits in its KV cache. The rest wait.

    Engines differ in shape as well as in speed. vLLM computes prompts in turn, pauses its answers meanwhile,
    and hardly slows with one more sequence. Another may compute them side by side and slow steeply. One sum
    describes them all, and its factors are fitted to how long requests take.

The cost
    For each endpoint we predict the request's TTFT and its time per token. The cost adds what the request
    would wait for itself to what it would make others wait. Each cause is one term, in seconds, so a decision
    can be read as a sum. Copying a prefix to one more endpoint serves later requests too, so they share its
    price. The score is the lowest cost divided by the endpoint's. Near ties are ties, and fall at random.

What we know
    A scrape is old when it arrives, and a burst that went by scrapes would all go to one endpoint. So each
    request is booked when it is routed, and the next pick sees it. Scrapes add only what our bookings cannot
    explain: other clients' requests, and the memory that answers have taken. Without a fresh scrape an
    endpoint's external load is unknown, which is not the same as none.

    The engine does not say what it has cached. We hash each prompt that we send, and evict the hashes as
    the engine would evict its blocks. There is no tokenizer: sizes are bytes, divided by a learned ratio.
    What leaves the device may stay in a slower tier, where a hit costs its load time. A next turn also finds
    the answer that it quotes.

What we check
    Predicted hits and predicted times are compared with what happened. A hit counts for as much as that
    endpoint's hits have come true. Times that keep missing give way to a plain count of requests. With neither
    trusted the policy is least-load. Both are still predicted and checked then, so they can win their say back.
    The same checks size a tier that the engine gives no size for, and reveal a cache that was emptied.

The files, in the order to read them
    scorer          The plugin, in its roles of Scorer and Predictor, and its metrics.
    prediction      TTFT, time per token and every term of the cost. A new term goes here.
    shortlist       Which endpoints of a large pool are scored. `holders` is its index of caches.
    targets         The terms of a request with latency targets. `answers` has those that it may delay.
    shedding        Refusing by the same forecast.
    split_handler   The plugin for split serving. `stages` prices a split, and `links` its copy.
    model           The cost model: follows the router's events, and keeps all of the state below.
    estimate        A request's length in tokens, and the typical lengths that it is guessed from.
    demand          How many requests would share a copy of a prefix.
    endpoint_load   What one endpoint is doing: our bookings, corrected by its scrapes. Its parts are
                    `prefill_queue`, `kv_memory`, `cache_model`, `slots`, `slowdown` and `overdue`.
    anchors         Corrects the cache model from an engine's KV events.
    speeds          The pool's speed and shape. `timings` feeds it finished requests, and `least_squares` fits them.
    capacity        The requests a second that one endpoint can take, for autoscaling.
    cache_checks    What reported hits teach: a slower tier's size and resets (`tiers`), and answers (`turns`).
    trust           The checks, and the say that they leave each belief.
"""
