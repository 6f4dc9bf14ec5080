-- Dead letters, and the erasing of a job with its letters.
local MAX_DEAD, DEFAULT_DEAD_TTL_MS = 1000, 604800000

local function dead_ttl_ms()
  return tonumber(redis.call('HGET', key('meta'), 'dead_letter_ttl_ms')) or DEFAULT_DEAD_TTL_MS
end

-- With no worker to sweep, a letter lasts until the newest one expires: up to two periods.
local function index_letter(rid, id)
  local index = key('letter', rid)
  redis.call('SET', index, (redis.call('GET', index) or '') .. id .. ' ', 'PX', 2 * dead_ttl_ms())
end

local function oldest_letter(after)
  return redis.call('XRANGE', key('dead'), after and '(' .. after or '-', '+', 'COUNT', 1)[1]
end

local function remove_letter(letter)
  local id, index = letter[1], key('letter', field_of(letter[2], 'rid'))
  if redis.call('GET', index) == id .. ' ' then redis.call('UNLINK', index) end
  return redis.call('XDEL', key('dead'), id)
end

-- Letters that the first release stored have no index and no expiry. They get both here, once.
-- Returns the time from which their period counts.
local function adopt_letters()
  local since = redis.call('HGET', key('meta'), 'letters_since')
  if since then return tonumber(since) end
  local letter = oldest_letter()
  while letter do
    local rid = field_of(letter[2], 'rid')
    if rid ~= '' then index_letter(rid, letter[1]) end
    letter = oldest_letter(letter[1])
  end
  redis.call('PEXPIRE', key('dead'), dead_ttl_ms())
  redis.call('HSET', key('meta'), 'letters_since', NOW)
  return NOW
end

-- `is_own` says that the letter is the job with this rid, and not just a command that named it.
local function add_dead_letter(reason, data, rid, is_own)
  if redis.call('XLEN', key('dead')) >= MAX_DEAD then remove_letter(oldest_letter()) end
  local id = redis.call('XADD', key('dead'), '*', 'reason', reason, 'data', data, 'rid', rid or '')
  redis.call('PEXPIRE', key('dead'), dead_ttl_ms())
  if is_own then index_letter(rid, id) end
end

local function erase_letters(rid)
  if redis.call('XLEN', key('dead')) > 0 then adopt_letters() end
  for id in string.gmatch(redis.call('GET', key('letter', rid)) or '', '%S+') do
    redis.call('XDEL', key('dead'), id)
  end
  redis.call('UNLINK', key('letter', rid))
end

-- Only its submit calls are remembered, so that a delayed copy of one does not run it again.
local function erase_job(rid)
  local job = read_job(rid, 'calls', 'staged')
  if job.staged then redis.call('UNLINK', job.staged) end
  for call in string.gmatch(job.calls or '', '%S+') do
    redis.call('HSET', forgotten_calls(0), call, '')
    redis.call('PEXPIRE', forgotten_calls(0), 2 * FORGOTTEN_MS)
  end
  redis.call('UNLINK', key('job', rid), key('reply', rid), key('drafts', rid), key('abort', rid),
    key('response', rid))
  redis.call('ZREM', key('sweeps'), rid)
end
