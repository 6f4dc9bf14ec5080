#!lua flags=allow-oom
-- Act on the records of batches. Each action is a method of BatchStore (`files.py`).
-- Only the holder of a batch's lease can record its progress or its ending.
-- requires files
-- requires announce
local LEASES = key('batch_leases')

local function read_batch(id)
  local names = {'tenant', 'input', 'expires', 'lease', 'cancelled_at', 'ended_as'}
  local values, batch = redis.call('HMGET', key('batch', id), unpack(names)), {}
  for i, name in ipairs(names) do batch[name] = values[i] end
  if not batch.tenant then return batch end
  -- Why no more of its rows may start.
  batch.stop = batch.cancelled_at and 'cancelled' or (tonumber(batch.expires) <= NOW and 'expired')
  batch.is_overdue = batch.expires + UNREACHED_MS < NOW
  return batch
end

-- A BatchRecord.
local function record_of(id)
  local batch = read_batch(id)
  if not batch.tenant then return false end
  local rest = redis.call('HMGET', key('batch', id), 'request', 'progress', 'ended_at')
  return {batch.tenant, rest[1], rest[2], batch.stop, batch.is_overdue, batch.cancelled_at,
    batch.ended_as, rest[3]}
end

local actions, batch = {}, args.id and read_batch(args.id)

-- For its tenant

function actions.read() return batch.tenant == args.tenant and record_of(args.id) end

function actions.list() return page_of('batches', record_of) end

function actions.cancel()
  if batch.tenant == args.tenant and not (batch.ended_as or batch.cancelled_at) then
    redis.call('HSET', key('batch', args.id), 'cancelled_at', NOW)
  end
  return actions.read()
end

-- For the gateways that run it

function actions.due()
  local due = redis.call('ZRANGE', LEASES, '-inf', NOW, 'BYSCORE', 'LIMIT', args.offset, args.count)
  return each(due, function(id)
    local one = read_batch(id)
    if not one.tenant then  -- it was deleted by hand
      redis.call('ZREM', LEASES, id)
      return false
    end
    local is_unstarted = one.stop and not redis.call('HGET', key('batch', id), 'progress')
    return {id, one.tenant, one.input, one.stop, not (is_unstarted or one.is_overdue)}
  end)
end

function actions.lease()
  local free_at = redis.call('ZSCORE', LEASES, args.id)
  if not free_at or (tonumber(free_at) > NOW and batch.lease ~= args.lease) then return false end
  redis.call('HSET', key('batch', args.id), 'lease', args.lease)
  redis.call('ZADD', LEASES, NOW + args.lease_ms, args.id)
  return record_of(args.id)
end

function actions.renew()
  if batch.lease ~= args.lease then return 'lost' end
  redis.call('ZADD', LEASES, NOW + args.lease_ms, args.id)
  if args.progress then redis.call('HSET', key('batch', args.id), 'progress', args.progress) end
  return batch.stop
end

function actions.release()
  if batch.lease == args.lease then
    redis.call('HDEL', key('batch', args.id), 'lease')
    redis.call('ZADD', LEASES, NOW, args.id)
  end
  return batch.ended_as
end

function actions.finish()
  if batch.lease ~= args.lease then return end
  local name, ended_as = key('batch', args.id), batch.cancelled_at and 'cancelled' or args.ended_as
  for _, file in ipairs(args.files) do add_file(batch.tenant, file) end
  if redis.call('HGET', name, 'progress') then  -- the folder of its parts has its name
    redis.call('ZADD', key('file_removals'), NOW, args.id)
  end
  redis.call('HSET', name, 'progress', args.progress, 'ended_as', ended_as, 'ended_at', NOW)
  redis.call('HDEL', name, 'lease')
  redis.call('PEXPIRE', name, BATCH_KEPT_MS)
  redis.call('ZREM', LEASES, args.id)
  add_to(key('batch_counts'), batch.tenant, -1)
  add_to(key('file', batch.input), 'readers', -1)
  announce(batch.tenant, 'batch.' .. ended_as, args.id)
end

return actions[args.action]()
