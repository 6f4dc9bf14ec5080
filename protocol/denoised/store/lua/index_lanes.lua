#!lua flags=allow-oom
-- Add one more page of the waiting jobs to their tenants' indexes. Returns done, more, or blocked.
--
-- This is the migration from layout 1. It is blocked while workers of that layout are alive, since
-- they keep no index. It also runs after each restart of Redis, where a torn write can have left a
-- job or a turn out. Its place is kept in `meta` and a page may be repeated, so any worker can go on.
-- requires turns
-- requires presence
local PAGE = 256

-- After an outage, the others have not had time to show that they are alive.
local function has_been_in_touch()
  local beat, since = unpack(redis.call('HMGET', SELF, 'beat', 'since'))
  return beat and NOW - beat <= args.lease_ms / 2 and NOW - since >= args.lease_ms
end

local function may_have_old_workers()
  for _, id in ipairs(live_workers()) do
    if not redis.call('HGET', key('worker', id), 'layout') then return true end
  end
  return args.was_blocked and not has_been_in_touch()
end

local run = server_info('server', 'run_id') or ''
local indexed_in, stored = unpack(redis.call('HMGET', key('meta'), 'indexed_in', 'index_cursors'))
if stored_layout == FIRST_LAYOUT and may_have_old_workers() then return 'blocked' end
local starts = stored_layout == FIRST_LAYOUT or indexed_in ~= run
if not stored_layout or not (starts or stored) then return 'done' end

stored_layout = LAYOUT
local cursors = starts and {} or cjson.decode(stored)
for _, lane in ipairs(starts and LANES or {}) do cursors[lane] = has_turns(lane) and '-' or nil end
for lane, cursor in pairs(cursors) do
  local page = redis.call('ZRANGE', key('lane', lane), cursor, '+', 'BYLEX', 'LIMIT', 0, PAGE)
  for _, member in ipairs(page) do
    add_waiting(tenant_of(read_job(string.sub(member, ORDER_WIDTH + 1), 'tenant').tenant), lane, member)
  end
  cursors[lane] = page[PAGE] and '(' .. page[PAGE]
end
redis.call('HSET', key('meta'), 'layout', LAYOUT, 'indexed_in', run, 'index_cursors', cjson.encode(cursors))
if next(cursors) then return 'more' end
redis.call('HDEL', key('meta'), 'index_cursors')
return 'done'
