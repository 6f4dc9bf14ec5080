#!lua flags=no-writes
-- Returns a QueueState (`types.py`).
-- requires unread
-- requires memory
-- requires tenants
local MAX_CAPPED = 500  -- the tenants with the most waiting jobs. The others' all count as waiting

-- Aborts and the like lie among the unread jobs. A script must be short, so each call counts one
-- more page, going on from `args.unread_count`. Commands that it has not reached count as jobs.
local function count_unread(counted)
  local after, seen, others, first = unpack(counted or {'0-0', 0, 0, ''})
  local last, more = visit_entries(COMMANDS, after, function(id, data)
    seen = seen + 1
    if not is_generate(data) then
      others = others + 1
    elseif first == '' then
      first = id
    end
  end)
  return {last, seen, others, first}, more == 1
end

-- The jobs that no worker could start now, because of their tenant's `max_running`.
local function count_held_back(oldest_unread)
  local count = 0
  for _, name in ipairs(redis.call('ZRANGE', key('capped'), -MAX_CAPPED, -1)) do
    local tenant = tenant_of(name)
    -- A command that somebody has deleted from the stream must not hide another tenant's job.
    local entry = first_waiting(tenant, 'unread')
    if tenant.max_running and (not entry or (oldest_unread and order_of(entry) >= oldest_unread)) then
      local room = math.max(0, tenant.max_running - redis.call('ZCARD', tenant.running))
      count = count + math.max(0, redis.call('ZCARD', tenant.waiting) - room)
    end
  end
  return count
end

local unread = redis.call('XLEN', COMMANDS)
local counted, more = count_unread(args.unread_count)
if not more and counted[2] ~= unread then
  counted, more = count_unread()  -- a worker has taken in some that were counted
end
local last, _, others, first = unpack(counted)

local oldest_unread = (first ~= '' or more) and order_of(first ~= '' and first or last)
local oldest = oldest_unread and math.min(NOW, time_of(oldest_unread)) or NOW
for _, lane in ipairs(LANES) do
  local head = head_of(lane)
  if head then oldest = math.min(oldest, time_of(head)) end
end

local workers, wants_memory = {}, 0
for _, id in ipairs(live_workers()) do
  local info, wants = unpack(redis.call('HMGET', key('worker', id), 'info', 'wants_memory'))
  workers[#workers + 1] = info or nil
  if wants == '1' then wants_memory = 1 end
end

-- Only a live worker takes back a lost one's jobs. Until then they wait where they are.
local orphans = redis.call('ZCOUNT', key('leases'), '-inf', NOW)
local queued = count_waiting() + math.max(0, unread - others) + redis.call('ZCARD', key('lane', 'closing')) + orphans
-- It takes a worker to abort or expire even a job that is held back, so then one job counts.
local needs_worker = unread > 0 or redis.call('ZCOUNT', key('deadlines'), '-inf', NOW) > 0
local held_back = math.max(0, math.min(count_held_back(oldest_unread), queued - (needs_worker and 1 or 0)))
return {
  queued - held_back,
  held_back,
  redis.call('ZCARD', key('leases')) - orphans,
  redis.call('XLEN', key('dead')),
  NOW - oldest,
  redis.call('HGET', key('model'), 'card'),
  workers,
  counted,
  more and 0 or 1,
  server_info('persistence', 'aof_enabled') or redis.call('HGET', key('meta'), 'aof_enabled'),
  reserve('') == false and 1 or 0,
  wants_memory,
}
