-- Sizes, order of use and pins, which max_bytes needs. No lookup depends on them.
-- ARGV has the name of an operation, and then its arguments.
local used, sizes, pins, pin_counts, counters = unpack(KEYS)
local call = redis.call

local function keys_in(list) return string.gmatch(list or '', '%x+') end
local function counter(name) return tonumber(call('HGET', counters, name)) or 0 end
local function is_pinned(key) return call('HEXISTS', pin_counts, key) == 1 end
local function size_of(key) return tonumber(call('HGET', sizes, key)) or 0 end

local function resize(key, size)
  local growth = size - size_of(key)
  if growth ~= 0 then call('HINCRBY', counters, 'bytes', growth) end
  if size > 0 then call('HSET', sizes, key, size) else call('HDEL', sizes, key) end
end

local function mark_used(key)
  if not is_pinned(key) then call('ZADD', used, call('HINCRBY', counters, 'clock', 1), key) end
end

local function add_pin(list)
  for key in keys_in(list) do
    call('HINCRBY', pin_counts, key, 1)
    call('ZREM', used, key)
  end
end

local function lengths()
  return table.concat({call('ZCARD', used), call('HLEN', sizes), call('HLEN', pins),
                       call('HLEN', pin_counts)}, ' ')
end

-- The entries are then counted again, a few at a time, from the position in `scan`.
local function start_over()
  call('UNLINK', sizes, pin_counts)
  local clock = call('ZRANGE', used, -1, -1, 'WITHSCORES')[2] or 0
  call('HSET', counters, 'bytes', 0, 'clock', clock, 'scan', '0 0')
  for _, list in ipairs(call('HVALS', pins)) do add_pin(list) end
end

local operations = {}

-- Keys and their sizes in turn, from ARGV[first] on.
local function record(first)
  for i = first, #ARGV, 2 do
    resize(ARGV[i], tonumber(ARGV[i + 1]))
    if not is_pinned(ARGV[i]) then call('ZADD', used, 'NX', 0, ARGV[i]) end
  end
end

function operations.record() record(2) end

function operations.record_scanned()
  record(4)
  if call('HGET', counters, 'scan') == ARGV[2] then call('HSET', counters, 'scan', ARGV[3]) end
end

function operations.forget()
  for i = 2, #ARGV do
    resize(ARGV[i], 0)
    call('ZREM', used, ARGV[i])
  end
end

function operations.touch()
  local states = {}
  for i = #ARGV, 2, -1 do
    local known = size_of(ARGV[i]) > 0
    if known then mark_used(ARGV[i]) end
    states[i - 1] = {known and 1 or 0, is_pinned(ARGV[i]) and 1 or 0}
  end
  return states
end

function operations.pin()
  local name, list = ARGV[2], ARGV[3]
  local before = call('HGET', pins, name) or ''
  add_pin(list)
  for key in keys_in(before) do
    if call('HINCRBY', pin_counts, key, -1) <= 0 then
      call('HDEL', pin_counts, key)
      if size_of(key) > 0 then mark_used(key) end
    end
  end
  if list == '' then call('HDEL', pins, name) else call('HSET', pins, name, list) end
  return before
end

function operations.state() return {counter('bytes'), call('HGET', counters, 'scan') or ''} end

function operations.oldest()
  local wanted, most, spared, found = tonumber(ARGV[2]), tonumber(ARGV[3]), {}, {}
  for key in keys_in(ARGV[4]) do spared[key] = true end
  local rank = 0
  while wanted > 0 and #found < most do
    local key = call('ZRANGE', used, rank, rank)[1]
    if not key then break end
    if not spared[key] then
      found[#found + 1] = key
      wanted = wanted - size_of(key)
    end
    rank = rank + 1
  end
  return found
end

function operations.sample()
  local page = call('HSCAN', sizes, call('HGET', counters, 'sample') or 0, 'COUNT', ARGV[2])
  call('HSET', counters, 'sample', page[1])
  return page[2]
end

-- A full server lets a script go on once it has written, and always lets it delete.
local recorded = call('HGET', counters, 'lengths')
call('HDEL', counters, 'lengths')
-- They differ if the server has evicted one of these keys, or an older release has written.
if recorded ~= lengths() then start_over() end
local result = operations[ARGV[1]]()
call('HSET', counters, 'lengths', lengths())
return result or 0
