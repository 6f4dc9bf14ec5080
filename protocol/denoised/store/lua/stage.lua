#!lua
-- Make an empty stream that expires, for a job's large first event, and return its key. The worker
-- adds the event with a plain XADD, and `publish.lua` renames the stream to the job's reply stream.
-- Returns false if the job has events already, or is no longer this claim's.
local STAGED_TTL_MS = 120000

local staged = key('staged', args.claim)
if redis.call('HGET', key('job', args.rid), 'claim') ~= args.claim then return false end
if redis.call('EXISTS', key('reply', args.rid)) == 1 then return false end

-- PERSIST and RENAME change nothing here. An ACL that lacks them refuses now, and not in `publish`.
redis.call('PERSIST', staged)
redis.call('XADD', staged, 'MAXLEN', '0', '*', 'data', '')
redis.call('PEXPIRE', staged, STAGED_TTL_MS)
redis.call('RENAME', staged, staged)
return staged
