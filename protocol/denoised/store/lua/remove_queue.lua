#!lua flags=allow-oom
-- Delete the keys of an empty queue that would never expire. Returns removed, or what is in the way:
-- unknown, workers, jobs, or `more` if it must be called again.
-- requires letters
-- requires unread
if redis.call('EXISTS', COMMANDS) == 0 then return 'unknown' end
if #live_workers() > 0 then return 'workers' end
local held = redis.call('ZCARD', key('leases')) + redis.call('ZCARD', key('lane', 'closing'))
if count_waiting() + held > 0 then return 'jobs' end

local others, has_jobs = {}, false
local _, more = visit_entries(COMMANDS, '0-0', function(id, data)
  if is_generate(data) then has_jobs = true else others[#others + 1] = id end
end)
if has_jobs then return 'jobs' end
if more == 1 then
  redis.call('XDEL', COMMANDS, unpack(others))  -- aborts and the like, with no job to apply to
  return 'more'
end

adopt_letters()
for _, name in ipairs({'commands', 'endings', 'meta', 'model', 'settings', 'users', 'capped', 'deadlines',
    'sweeps', 'wake', 'workers', 'lane:shutdown', 'turns:high', 'turns:normal', 'turns:low'}) do
  redis.call('UNLINK', key(name))
end
return 'removed'
