#!lua flags=allow-oom
-- Write the new events of a worker's jobs. Returns ok, abort or lost for each job.
-- A write needs the job's claim and the next sequence number: that fences off an old owner, and
-- makes a repeat harmless.
-- requires letters
-- requires jobs
-- requires feeds
local WEBHOOKS_ONLY, WEBHOOKS_TTL_MS = 'denoised.webhooks', 7 * DAY_MS
local READ_AT_ENDING, NOTHING = {'final', 'notify', 'user', 'forget', 'entry', 'tenant', 'estimate',
  'prepaid', 'charge', 'turn'}, {}
local EXPIRY = string.format('%d', NOW + args.reply_ttl_ms)

local ended = {}

-- A stray key of another type must not fail the whole batch.
local function append(stream, ...)
  local id = redis.pcall('XADD', stream, ...)
  if type(id) == 'string' then return id end
  redis.call('DEL', stream)
  return redis.call('XADD', stream, ...)
end

local function add_event(rid, data, is_snapshot)
  local id = append(key('reply', rid), '*', 'data', data)
  if is_snapshot and redis.call('RPUSH', key('drafts', rid), id) > args.max_snapshots then
    redis.call('XDEL', key('reply', rid), redis.call('LPOP', key('drafts', rid)))
  end
  return id
end

-- Make the stream that `stage.lua` prepared the job's reply stream. Returns its one entry's id.
local function add_staged_event(rid, staged)
  redis.call('RENAME', staged.key, key('reply', rid))
  redis.call('PERSIST', key('reply', rid))
  return staged.id
end

-- Each entry names the one before it, so that any reader can tell if it has missed some.
local function add_to_feed(name, fields)
  local previous, rule, bound = last_ending(name), 'MAXLEN', MAX_FEED
  if previous then rule, bound = feed_trim(name, args.reply_ttl_ms) end
  append(key('done', name), rule, bound, '*', 'previous', previous or '', unpack(fields))
  keep_feed(name, UNREAD_TTL_MS)
end

-- `rid` and `entry` name the ending, even if a replayed write has added it twice.
local function add_for_webhooks(job, fields)
  local rule, bound = 'MINID', math.max(0, NOW - WEBHOOKS_TTL_MS)
  local length = redis.pcall('XLEN', key('endings'))
  if type(length) == 'number' and length >= MAX_FEED then rule, bound = 'MAXLEN', MAX_FEED end
  local cancelled = job.notify == WEBHOOKS_ONLY and redis.call('HGET', key('response', job.rid), 'cancelled')
  append(key('endings'), rule, bound, '*', 'notify', job.notify, 'entry', job.entry,
    'cancelled', cancelled or '', unpack(fields))
end

local function notify(job, write)
  local fields = {'rid', job.rid, 'status', write.status, 'reason', write.reason,
    'user', job.user or '', 'tenant', job.tenant or DEFAULT_TENANT, 'model', served_model(),
    'prompt_tokens', write.usage[1], 'completion_tokens', write.usage[2]}
  if job.notify ~= WEBHOOKS_ONLY then add_to_feed(job.notify, fields) end
  add_for_webhooks(job, fields)
end

-- Store the job's ending state, count it, drop what only a takeover needs, and start its expiry.
local function finish(record, job, write, has_streamed)
  local rid = write.rid
  if write.letter then add_dead_letter(write.letter, read_job(rid, 'data').data or '', rid, true) end
  redis.call('HSET', record, 'sequence', write.sequence, 'final', write.final, 'state', write.status)
  add_usage(job.tenant, write.status, write.usage, args.usage_ttl_ms)
  redis.call('HDEL', record, 'data', 'checkpoint', 'message', 'traceparent', 'settings',
    'starter', 'run', 'last', 'event_bytes', 'estimate', 'prepaid', 'charge', 'turn')
  settle_ending(job, write.status, write.usage[1] + write.usage[2])
  ended[#ended + 1] = rid
  redis.call('PEXPIREAT', record, EXPIRY)
  redis.call('PEXPIREAT', key('reply', rid), EXPIRY)
  if string.sub(rid, 1, 5) == 'resp_' then redis.call('PEXPIREAT', key('response', rid), EXPIRY) end
  if not has_streamed then return end
  redis.call('DEL', key('tokens', rid))
  if redis.call('PEXPIREAT', key('drafts', rid), EXPIRY) == 1 then
    redis.call('ZADD', key('sweeps'), NOW + math.min(args.reply_ttl_ms, args.snapshot_ttl_ms), rid)
  end
end

-- Store the progress of a job that goes on. `last` is the id of its newest event. The hash is written
-- last, so if Redis dies halfway, it says how much counts. See `recover` in `jobs.lua`.
local function advance(record, write, last)
  if write.tokens ~= '' then redis.call('APPEND', key('tokens', write.rid), write.tokens) end
  redis.call('HSET', record, 'sequence', write.sequence, 'final', write.final,
    'checkpoint', write.checkpoint, 'last', last .. ' ' .. write.final)
end

-- `sequence` and `final` come as strings: Redis is slow to spell a Lua number.
local function publish(write)
  local rid, record = write.rid, key('job', write.rid)
  local values = redis.call('HMGET', record, 'claim', 'sequence', 'abort', 'run',
    unpack(write.status and READ_AT_ENDING or NOTHING))
  local claim, sequence, abort, run = values[1], values[2], values[3], values[4]
  if claim ~= write.claim then return 'lost' end
  recover(rid, run)
  local ahead = write.sequence - sequence  -- 1 for the next write, and 0 for a repeat
  if ahead > 1 or ahead == 1 and write.staged and redis.call('XLEN', write.staged.key) ~= 1 then
    requeue(rid, {})  -- a failover lost earlier writes, so go on from what Redis kept
    return 'lost'
  elseif ahead == 1 then
    local last = write.staged and add_staged_event(rid, write.staged)
    for _, event in ipairs(write.events) do
      local data, is_snapshot = event[1], event[2]
      last = add_event(rid, data, is_snapshot)
    end
    if not write.status then
      advance(record, write, last)
    else
      local job = {rid = rid}
      for i, name in ipairs(READ_AT_ENDING) do job[name] = values[4 + i] or nil end
      finish(record, job, write, job.final or #write.events > (write.staged and 0 or 1))
      if job.notify then notify(job, write) end
      if job.forget then
        erase_letters(rid)
        erase_job(rid)
      end
    end
  end
  return abort and 'abort' or 'ok'
end

local states = each(args.writes, function(write)
  local state = publish(write)
  if write.staged then redis.call('UNLINK', write.staged.key) end  -- if it was not used
  return state
end)
for from = 1, #ended, 1000 do  -- Lua's stack limits a call's arguments
  redis.call('ZREM', key('leases'), unpack(ended, from, math.min(#ended, from + 999)))
end
save_tenants()
return states
