#!lua flags=no-writes
-- The queue: {waiting, running, dead letters, the longest wait in ms, the card, workers' records}.
local oldest = NOW
for _, lane in ipairs(LANES) do
  local head = head_of(lane)
  if head then oldest = math.min(oldest, time_of(head)) end
end
local first = redis.call('XRANGE', COMMANDS, '-', '+', 'COUNT', 1)[1]
if first then oldest = math.min(oldest, time_of(order_of(first[1]))) end

local workers = {}
for _, id in ipairs(live_workers()) do
  workers[#workers + 1] = redis.call('HGET', key('worker', id), 'info') or nil
end
return {
  count_waiting() + redis.call('XLEN', COMMANDS) + redis.call('ZCARD', key('lane', 'closing')),
  redis.call('ZCARD', key('leases')),
  redis.call('XLEN', key('dead')),
  NOW - oldest,
  redis.call('HGET', key('model'), 'card'),
  workers,
}
