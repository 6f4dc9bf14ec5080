#!lua flags=allow-oom
-- Take in a batch of commands. `claim.lua` can do so too.
-- requires jobs
-- requires commands
take_in()
