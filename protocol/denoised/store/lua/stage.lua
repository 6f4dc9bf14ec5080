#!lua
-- Make an empty stream that expires, for a job's large first event, and return its key. The worker
-- adds the event with a plain XADD, and `publish.lua` renames the stream to the job's reply stream.
-- Returns false if the job has events already, or is no longer this claim's.
local STAGED_TTL_MS = 120000

-- The jobs of one claim share its token, so the name needs the rid too.
local staged, job = key('staged', args.claim .. '/' .. args.rid), read_job(args.rid, 'claim', 'staged')
if job.claim ~= args.claim then return false end
if redis.call('EXISTS', key('reply', args.rid)) == 1 then return false end

-- PERSIST and RENAME change nothing here. An ACL that lacks them refuses now, and not in `publish`.
redis.call('PERSIST', staged)
redis.call('XADD', staged, 'MAXLEN', '0', '*', 'data', '')
redis.call('PEXPIRE', staged, STAGED_TTL_MS)
redis.call('RENAME', staged, staged)
if job.staged and job.staged ~= staged then redis.call('UNLINK', job.staged) end
redis.call('HSET', key('job', args.rid), 'staged', staged)
return staged
