#!lua
-- Add `generate` commands and record their jobs in one write, so that a client can tell a lost job
-- from a waiting one. For each SubmitItem it returns a SubmitResult (`types.py`), which is
-- {outcome, unread, limit, stored_command, retry_after_ms} without the unused fields at its end.
-- requires memory
-- requires tenants
local MAX_CALLS_BYTES = 1024
local limits = redis.call('HMGET', key('meta'), 'max_command_bytes', 'max_waiting')
local max_bytes = tonumber(limits[1]) or args.max_command_bytes
local max_waiting = tonumber(limits[2]) or args.max_waiting
local unread, waiting = redis.call('XLEN', COMMANDS), count_waiting()

-- A late retry of a submit must not bring back a job that has been forgotten (erased) since.
local forgotten_keys = {}
for ago = 0, 1 do
  local calls = forgotten_calls(ago)
  if redis.call('PTTL', calls) ~= -2 then forgotten_keys[#forgotten_keys + 1] = calls end
end

local function was_forgotten(call)
  for _, calls in ipairs(forgotten_keys) do
    if redis.call('HGET', calls, call) then return true end
  end
end

-- Answer a submit whose rid already has a job. An item has no digest if its rid is random, and then
-- that job can only be from an earlier try of the same submit.
local function submit_existing(item, job)
  if not item.digest then return {'known', 0} end
  if job.digest and job.digest ~= item.digest then return {'conflict'} end
  local calls = job.calls or ''
  if not string.find(calls, item.call, 1, true) then
    calls = string.sub(calls .. item.call .. ' ', -MAX_CALLS_BYTES)
    redis.call('HSET', key('job', item.rid), 'calls', calls)
  end
  if job.digest then return {'known', job.state == 'submitted' and unread or 0} end
  -- The first release stored no digest, so the client compares the command, if that is still there.
  local fields = job.state == 'submitted' and read_command(job.entry)
  return {'compare', 0, 0, fields and data_of(fields) or read_job(item.rid, 'data').data or ''}
end

-- `added` and `known` come with the number of unread commands, any of which may have this rid.
local function submit(item)
  if was_forgotten(item.call) then return {'known', 0} end
  local job = read_job(item.rid, 'state', 'entry', 'digest', 'calls')
  if job.state and (job.state ~= 'submitted' or read_command(job.entry)) then
    return submit_existing(item, job)
  end

  if #item.data > max_bytes then return {'too_large', 0, max_bytes} end
  if unread + waiting >= max_waiting then return {'overloaded', 0, max_waiting} end
  local tenant = tenant_of(item.tenant)
  local limit, value, retry_ms = reached_limit(tenant, item.room, not item.admitted and item.tokens)
  if limit then return {limit, 0, value, '', retry_ms} end
  local fits = reserve(item.data)  -- nil if Redis hides its memory use
  if fits == false then return {'memory'} end

  stamp_layout()
  local record, entry = key('job', item.rid), redis.call('XADD', COMMANDS, '*', 'data', item.data)
  redis.call('HSET', record, 'state', 'submitted', 'entry', entry, 'unread', unread,
    'calls', item.call .. ' ', 'tenant', tenant.name, 'lane', item.lane)
  -- A queue that does not use tenants is spared this index.
  if has_turns(item.lane) and (item.tenant or tenant.max_waiting or tenant.max_running) then
    redis.call('ZADD', tenant.waiting, '0', 'unread ' .. entry)
    index_if_capped(tenant)
  end
  prepay(tenant, item.rid, item.tokens)
  if item.digest then redis.call('HSET', record, 'digest', item.digest) end
  if not fits then redis.call('HSET', record, 'unchecked', 1) end
  unread = unread + 1
  return {'added', unread - 1}
end

return each(args.items, submit)
