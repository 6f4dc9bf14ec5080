#!lua flags=allow-oom
-- Hand back every job of a worker, even one whose claim it never saw. Returns how many.
-- requires letters
-- requires jobs
local mine = args.worker .. '/'
local rids = jobs_with_claim(function(claim) return string.sub(claim, 1, #mine) == mine end)
-- After a crash one of them is likely the cause. Groups of the square root make the fewest rounds:
-- one for each group, and then one for each job of the group that crashes again.
local how = {max_attempts = args.max_attempts, max_retried = math.floor(math.sqrt(#rids))}
for _, rid in ipairs(rids) do requeue(rid, how) end
redis.call('ZREM', key('workers'), args.worker)
redis.call('DEL', key('worker', args.worker))

-- An autoscaler counts only the plain lanes. So that it sees work when the last worker has left,
-- the first job of each routed lane goes back to its plain one.
for _, lane in ipairs(LANES) do
  local base_lane = string.match(lane, '(.+)@')
  local head = base_lane and head_of(lane)
  if head then
    local job = read_job(string.sub(head, ORDER_WIDTH + 1), 'tenant')
    redis.call('ZREM', key('lane', lane), head)
    redis.call('ZADD', key('lane', base_lane), 0, head)
    redis.call('HDEL', key('job', job.rid), 'route')
    if has_turns(base_lane) then
      remove_waiting(tenant_of(job.tenant), lane, head)
      add_waiting(tenant_of(job.tenant), base_lane, head)
    end
  end
end
return #rids
