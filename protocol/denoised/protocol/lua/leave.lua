#!lua flags=allow-oom
-- Hand back every job of a worker, even one whose claim it never saw. Returns how many.
-- requires jobs
local mine = args.worker .. '/'
local rids = claimed(function(claim) return string.sub(claim, 1, #mine) == mine end)
-- After a crash one of them is likely the cause. Groups of the square root make the fewest rounds:
-- one for each group, and then one for each job of the group that crashes again.
local company = math.floor(math.sqrt(#rids))
for _, rid in ipairs(rids) do requeue(rid, args.max_attempts, company) end
redis.call('ZREM', key('workers'), args.worker)
redis.call('DEL', key('worker', args.worker))
return #rids
