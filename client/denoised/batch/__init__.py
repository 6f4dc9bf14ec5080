"""Runs a file of jobs on a queue and writes the results in order. A stopped run can resume.

Each row becomes a `requests.RowRequest`, whose jobs run in a `window.InFlightWindow`. A
`resume.Checkpoint` records the progress. `run.Batch` joins these to a local `source.Source` and a
local output, `resume.ResumeState`. The gateway joins them to its stored files instead.

It prints nothing: it reports progress to a callback, and raises `options.BatchError`. It may import
the client, the protocol and the runtime. What needs the gateway's code is passed in.
"""
