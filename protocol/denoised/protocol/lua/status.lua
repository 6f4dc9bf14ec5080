#!lua flags=no-writes
-- The queue: {waiting, running, dead letters, the longest wait in ms, the card, workers' records}.
local oldest = NOW
for _, lane in ipairs(LANES) do
  local head = head_of(lane)
  if head then oldest = math.min(oldest, time_of(head)) end
end

-- While no worker takes commands in, aborts and the like lie among the jobs. A script must be
-- short, so only the oldest are looked at, and the rest count as jobs.
local MAX_LOOKS, MAX_LOOK_BYTES = 1000, 1000000

local function is_generate(data)
  return string.find(data, '\164type\168generate', 1, true)
    or string.find(data, '"type"%s*:%s*"generate"')
end

local unread, after, looks, bytes = redis.call('XLEN', COMMANDS), '-', 0, 0
while true do
  local entry = redis.call('XRANGE', COMMANDS, after, '+', 'COUNT', 1)[1]
  if not entry then break end
  local data = data_of(entry[2])
  after, looks, bytes = '(' .. entry[1], looks + 1, bytes + #data
  local is_last = looks > MAX_LOOKS or bytes > MAX_LOOK_BYTES
  if is_last or is_generate(data) then
    oldest = math.min(oldest, time_of(order_of(entry[1])))
  else
    unread = unread - 1
  end
  if is_last then break end
end

local workers = {}
for _, id in ipairs(live_workers()) do
  workers[#workers + 1] = redis.call('HGET', key('worker', id), 'info') or nil
end
return {
  count_waiting() + unread + redis.call('ZCARD', key('lane', 'closing')),
  redis.call('ZCARD', key('leases')),
  redis.call('XLEN', key('dead')),
  NOW - oldest,
  redis.call('HGET', key('model'), 'card'),
  workers,
}
