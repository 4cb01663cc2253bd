"""Outcomes under faults: what the customers of a support agent get, with each way of protecting it.

Run `python -m benchmarks.outcomes [--turns N] [--json FILE]`.

The services and the model are in-process fakes, and time is simulated. A turn arrives each second, and turns overlap
as they would on a server. A model request takes 0.8 s and any other 0.1 s, whether it fails or not. The libraries'
own processor and disk time is left out: `benchmarks.overhead` measures that. tenacity, LangChain's agent with its
middleware, and degrade with its SQLite ledger are the real ones.

Every contender gets the same turns and the same faults: whether a turn's n-th request to a service fails is fixed by
the seed, and so are the times of outages and rate limits. degrade's jitter has no seed, so its rows vary a little.
`shop.py` describes the mixes, and `contenders.py` the set-ups.

A turn asks for one to four things: an order's status, a ticket, a refund, a text message. Its reply is the model's
words or a template, plus any notices. The model is scripted: it reports what its tools told it, does not call a
failed tool again, and rewords its arguments when it starts over.

Each turn is in one of the first three columns:

Answered
    A model wrote the reply, and all that was asked for is served. A status is served if the reply gives it, from
    either carrier. A write is served if the reply says that it is done or queued, and it has taken effect by the
    end of the run, which includes emptying the queue. A repeated write does not count against this column.
Partly
    A model wrote the reply, but something was not served: it failed, or the reply says that it is uncertain.
Template
    No model wrote the reply: the customer got a fixed apology, with notices or without, or an error.
Queued
    Of the answered turns, those in which a write was queued and not yet done when the reply went out.
Repeated
    Effects beyond the first, summed over all the writes that were asked for, by the services' own records.
Untold
    Writes that took effect while the reply does not say that they are done, queued or uncertain.
Requests
    All requests to all services and models, failed ones and background jobs too, per turn.
Load
    Requests that reached a service while it was down or rate-limited. Mixes with no such periods have none.
p50, p99
    Simulated seconds from a turn's arrival to its reply, over all turns, by nearest rank. Failing is quick, so
    read these beside the first column.

"Unanswered" in the table of targets is Partly plus Template.
"""
