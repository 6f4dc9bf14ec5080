#!lua flags=allow-oom
-- Write the new events of a worker's jobs. Returns ok, abort or lost for each job.
-- A write needs the job's claim and the next sequence number: that fences off an old owner, and
-- makes a repeat harmless.
-- requires jobs

-- A stray key of another type must not fail the whole batch.
local function append(stream, ...)
  local id = redis.pcall('XADD', stream, ...)
  if type(id) == 'string' then return id end
  redis.call('DEL', stream)
  return redis.call('XADD', stream, ...)
end

local function add_event(rid, data, is_draft)
  local id = append(key('reply', rid), '*', 'data', data)
  if is_draft and redis.call('RPUSH', key('drafts', rid), id) > args.max_snapshots then
    redis.call('XDEL', key('reply', rid), redis.call('LPOP', key('drafts', rid)))
  end
end

local function notify(job, status)
  local feed = key('done', job.notify)
  append(feed, 'MINID', math.max(0, NOW - args.reply_ttl_ms), '*',
    'rid', job.rid, 'status', status, 'user', job.user or '')
  redis.call('PEXPIRE', feed, args.reply_ttl_ms)
  redis.call('PEXPIRE', key('read', job.notify), args.reply_ttl_ms)
end

local function finish(rid, status)
  local job, expires = read_job(rid, 'notify', 'user'), NOW + args.reply_ttl_ms
  redis.call('HSET', key('job', rid), 'state', status)
  redis.call('HDEL', key('job', rid), 'data', 'checkpoint', 'message')
  redis.call('DEL', key('tokens', rid))
  redis.call('ZREM', key('leases'), rid)
  redis.call('PEXPIREAT', key('job', rid), expires)
  redis.call('PEXPIREAT', key('reply', rid), expires)
  if redis.call('PEXPIREAT', key('drafts', rid), expires) == 1 then
    redis.call('ZADD', key('sweeps'), math.min(expires, NOW + args.snapshot_ttl_ms), rid)
  end
  if job.notify then notify(job, status) end
end

local function publish(write)
  local rid = write.rid
  local job = read_job(rid, 'claim', 'sequence', 'abort')
  if job.claim ~= write.claim then return 'lost' end
  if write.sequence > job.sequence + 1 then
    requeue(rid)  -- a failover lost earlier writes, so go on from what the server kept
    return 'lost'
  end
  if write.sequence > tonumber(job.sequence) then
    for _, event in ipairs(write.events) do add_event(rid, event[1], event[2]) end
    redis.call('HSET', key('job', rid), 'sequence', write.sequence, 'final', write.final)
    if write.status then
      finish(rid, write.status)
    elseif write.checkpoint then
      redis.call('HSET', key('job', rid), 'checkpoint', write.checkpoint)
      if write.tokens ~= '' then redis.call('APPEND', key('tokens', rid), write.tokens) end
    end
  end
  return job.abort and 'abort' or 'ok'
end

local states = {}
for i, write in ipairs(args.writes) do states[i] = publish(write) end
return states
