"""The default policy: send each request to the endpoint where it costs the fewest seconds.

The engine
    A model server works in steps. Each step makes one token for every running sequence, and computes some
    of the prompts that are waiting, in order of arrival. So there are two kinds of work:

    prefill   The prompt's tokens that are not in the prefix cache. It decides the time to first token
              (TTFT), and it pauses every answer that is running there.
    decode    One step for each token of the answer. A step takes longer with more sequences, and with
              longer contexts.

    Both are counted in units of work, each about as much as computing one token. Seconds are work times a
    speed, and the speeds are learned from how long requests take.

The cost
    For each endpoint we predict the request's TTFT and its time per token. The cost adds what the request
    would wait for itself to what it would make others wait. Each cause is one term, in seconds, so terms
    need no weights against each other and a decision can be read as a sum. The score is the lowest cost
    divided by the endpoint's. Idle endpoints must tie exactly, so that the picker spreads at random.

What we know
    A scrape is old when it arrives, and a burst that went by scrapes would all go to one endpoint. So each
    request is booked when it is routed, and the next pick sees it. Scrapes add only what our bookings cannot
    explain: other clients' requests, and the memory that answers have taken. Without a fresh scrape an
    endpoint's external load is unknown, which is not the same as none.

    The engine does not say what it has cached. We hash each prompt that we send, and evict the hashes as
    the engine would evict its blocks. There is no tokenizer: sizes are bytes, divided by a learned ratio.

The files, in the order to read them
    scorer          The plugin, in its roles of Scorer and Predictor.
    prediction      TTFT, time per token and every term of the cost. A new term goes here.
    model           The cost model: follows the router's events, and keeps all of the state below.
    estimate        A request's length in tokens, and the typical lengths that it is guessed from.
    endpoint_load   What one endpoint is doing: our bookings, corrected by its scrapes. Its parts are
                    `prefill_queue`, `kv_memory` and `cache_model`.
    speeds          Units of work, and the seconds that each takes. `timings` feeds it finished requests.
"""
