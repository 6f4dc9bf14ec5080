-- The start of every script: a queue's keys, and the check that we understand what is in them.
--
--   commands         stream  public: commands that no worker has taken in yet
--   reply:<rid>      stream  public: a job's events
--   done:<name>      stream  public: endings of the jobs with that `notify`
--   endings          stream  the same for all such jobs, which gateways post to webhooks; capped
--   read:<name>      string  how far `Client.endings` has got in that feed
--   rewritten:<name> string  the run of Redis in which that feed was last rewritten; expires
--   meta             hash    `layout`, `routed` (see LANES), `letters_since` (see `letters.lua`),
--                            the workers' settings, how often each lane was passed over, its
--                            `level` (see `turns.lua`), and the progress of `index_lanes.lua`
--   model            hash    the served model: `name`, `card`, `tokenizer`, `tokenizer_hash`
--   job:<rid>        hash    see `jobs.lua`
--   tokens:<rid>     string  a streamed job's published tokens, each followed by a space
--   staged:<id>      stream  a job's large first event, until it is published (`stage.lua`); expires
--   drafts:<rid>     list    entry ids of the snapshots in its reply stream
--   response:<rid>   hash    what the Responses API keeps beside a job; see `response.lua`
--   abort:<rid>      string  the order of an abort that overtook its job in intake; expires
--   forgotten:<n>    hash    the submit calls of the jobs forgotten in one period; expires
--   lane:<name>      zset    waiting jobs, all with score 0, as order .. rid
--   turns:<lane>     zset    tenant -> its weighted service, for those whose next job may start
--   waiting:<tenant> zset    its jobs in the lanes and in `commands`; see `tenants.lua`
--   running:<tenant> zset    rid -> when it started, if the tenant has a `max_running`
--   capped           zset    tenant -> about how many of its jobs wait, if it has a `max_running`
--   tenant:<tenant>  string  its account, as msgpack; see `tenants.lua`; expires
--   settings         hash    tenant -> a copy of its settings, as JSON; see `tenants.py`
--   usage:<day>      hash    a day's totals; see `usage.lua`; expires
--   usage_days       zset    the days that have totals, each with itself as its score; expires
--   deadlines        zset    rid -> when it expires unless it has started
--   leases           zset    rid -> when its worker counts as lost
--   sweeps           zset    rid -> when its snapshots go
--   users            hash    user -> waiting jobs
--   dead             stream  dead letters: `reason`, `data` and perhaps `rid`
--   letter:<rid>     string  the ids of a job's dead letters, each followed by a space; expires
--   wake             stream  tells workers that there is something to claim or to abort
--   workers          zset    worker id -> when it counts as gone
--   worker:<id>      hash    `info`, `load`, `room`, `beat`, `since`, `shutdown`, `profile`,
--                            `weights`, `reserved`, `wants_memory`, `layout`; expires
--   nudge:<id>       stream  ends one client's blocked read (see `unblock.lua`); expires
--
-- To "take in" a command is to move it from `commands` to a job's hash and lane (`commands.lua`).
-- An "order" is a command's entry id, padded so that it sorts as text (`order_of`). A "profile" is
-- a hash that is equal for workers which can serve the same jobs.
--
-- Times are milliseconds on Redis's clock. Raise LAYOUT with any change that an older
-- script would misread. Layout 1 has no tenants. These scripts work in it too, without turns or
-- limits, until `index_lanes.lua` migrates it.
local LAYOUT, FIRST_LAYOUT = '2', '1'

local COMMANDS = KEYS[1]
local PREFIX = string.sub(COMMANDS, 1, -#'commands' - 1)
local args = cmsgpack.unpack(ARGV[1])

local function key(kind, name)
  return name and PREFIX .. kind .. ':' .. name or PREFIX .. kind
end

local stored_layout, routed = unpack(redis.call('HMGET', key('meta'), 'layout', 'routed'))
if stored_layout and stored_layout ~= LAYOUT and stored_layout ~= FIRST_LAYOUT then
  return redis.error_reply('LAYOUT is stored in layout ' .. stored_layout .. ', and this version of '
    .. 'Denoised reads layout ' .. LAYOUT .. '. Use the version that wrote it, or another queue.')
end

local function stamp_layout()
  if not stored_layout then redis.call('HSET', key('meta'), 'layout', LAYOUT) end
  stored_layout = stored_layout or LAYOUT
end

local clock = redis.call('TIME')
local NOW = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- In the order in which they are served. `retry` holds the jobs that have lost a worker.
-- Two more lanes hold no work: `closing` (jobs that only need their ending) and `shutdown`.
-- A lane named `<base>@<profile>` holds jobs that only workers with that profile can serve.
-- Its jobs have reached the front of the base lane once, so it is served just before that lane.
local LANES = {}
for _, base in ipairs({'retry', 'high', 'normal', 'low'}) do
  for lane in string.gmatch(routed or '', base .. '@%x+') do LANES[#LANES + 1] = lane end
  LANES[#LANES + 1] = base
end
local ENDED = {finished = true, failed = true, aborted = true}
local DEFAULT_TENANT = 'default'
local ORDER_WIDTH, ZEROS = 40, '00000000000000000000'

local function each(items, answer)
  local answers = {}
  for i, item in ipairs(items) do answers[i] = answer(item) end
  return answers
end

-- An entry id, padded so that comparing strings compares ids.
local function order_of(id)
  local ms, sequence = string.match(id, '(%d+)-(%d+)')
  return string.sub(ZEROS, #ms + 1) .. ms .. string.sub(ZEROS, #sequence + 1) .. sequence
end

local function time_of(order)
  return tonumber(string.sub(order, 1, 20))
end

local function read_job(rid, ...)
  local names, values, job = {...}, redis.call('HMGET', key('job', rid), ...), {rid = rid}
  for i = 1, #names do
    if values[i] then job[names[i]] = values[i] end
  end
  return job
end

local function lane_of(job)
  -- A worker of the first release leaves `route` behind when it moves a job to `closing`.
  return job.route and job.place ~= 'closing' and job.place .. '@' .. job.route or job.place
end

-- The lane's first member (order .. rid), or nil.
local function head_of(lane)
  return redis.call('ZRANGE', key('lane', lane), '0', '0')[1]
end

local function count_waiting()
  local count = 0
  for _, lane in ipairs(LANES) do count = count + redis.call('ZCARD', key('lane', lane)) end
  return count
end

local function live_workers()
  return redis.call('ZRANGE', key('workers'), NOW, '+inf', 'BYSCORE')
end

local function read_command(id)
  local entry = redis.call('XRANGE', COMMANDS, id, id)[1]
  return entry and entry[2]
end

local function field_of(fields, name)
  local value = ''
  for i = 1, #fields, 2 do
    if fields[i] == name then value = fields[i + 1] end
  end
  return value
end

local function data_of(fields)
  return field_of(fields, 'data')
end

-- A forgotten job's submit calls are remembered for this period and the next.
local FORGOTTEN_MS = 900000

local function forgotten_calls(periods_ago)
  return key('forgotten', math.floor(NOW / FORGOTTEN_MS) - periods_ago)
end

local info_sections = {}

-- One value of INFO, or nil if an ACL or a managed service hides it.
local function server_info(section, name)
  local text = info_sections[section] or redis.pcall('INFO', section)
  info_sections[section] = text
  return type(text) == 'string' and string.match(text, '\n' .. name .. ':([^\r]*)') or nil
end
