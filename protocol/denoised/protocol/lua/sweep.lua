#!lua flags=allow-oom
-- Remove the snapshots of a few jobs that ended a while ago. Returns 1 if more are due.
-- requires jobs
local function sweep(rid)
  local reply, drafts = key('reply', rid), {}
  local expires = redis.call('PEXPIRETIME', reply)
  for _, id in ipairs(redis.call('LRANGE', key('drafts', rid), 0, -1)) do drafts[id] = true end
  redis.call('DEL', key('drafts', rid))
  if expires < 0 or redis.call('TYPE', reply).ok ~= 'stream' then return end

  -- XDEL frees nothing while a neighbouring entry lives, so the stream is written again.
  local entries = redis.call('XRANGE', reply, '-', '+')
  redis.call('UNLINK', reply)
  for _, entry in ipairs(entries) do
    if not drafts[entry[1]] then redis.call('XADD', reply, entry[1], unpack(entry[2])) end
  end
  redis.call('PEXPIREAT', reply, expires)
end

for _, rid in ipairs(due('sweeps', 4)) do
  redis.call('ZREM', key('sweeps'), rid)
  sweep(rid)
end
return #due('sweeps', 1)
