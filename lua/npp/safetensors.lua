-- The safetensors format: a length, a JSON header, and the tensors' bytes.
local Tensor = require "npp.tensor"
local core = require "npp.core"
local devices = require "npp.devices"
local errors = require "npp.errors"
local files = require "npp.files"
local json = require "npp.json"
local options = require "npp.options"
local scope = require "npp.scope"

local safetensors = {}

local MAX_HEADER_BYTES = 100000000 -- the format's own limit
local DTYPES = { F32 = "f32", BF16 = "bf16", F16 = "f16", I32 = "i32", I64 = "i64", U8 = "u8" }
local WIDTHS = { F32 = 4, BF16 = 2, F16 = 2, I32 = 4, I64 = 8, U8 = 1 }

---@class npp.StoredTensor
---@field name string
---@field path string
---@field modified number when the file was written
---@field dtype string ours, or the file's own name for a type that we cannot read
---@field shape integer[]
---@field offset integer in the file
---@field bytes integer

---@param list any
---@return boolean
local function is_sizes(list)
  for key, size in pairs(type(list) == "table" and list or { false }) do
    if math.type(key) ~= "integer" or math.type(size) ~= "integer" or size < 0 then
      return false
    end
  end
  return true
end

---@param entry any
---@return boolean
local function is_consistent(entry)
  if type(entry) ~= "table" or not is_sizes(entry.shape) or not is_sizes(entry.data_offsets) then
    return false
  elseif type(entry.dtype) ~= "string" or #entry.data_offsets ~= 2 then
    return false
  end
  local bytes, count = entry.data_offsets[2] - entry.data_offsets[1], 1.0
  for _, size in ipairs(entry.shape) do
    count = count * size
  end
  return bytes >= 0 and (not WIDTHS[entry.dtype] or bytes == count * WIDTHS[entry.dtype])
end

---@param path string
---@return table header
---@return integer start where the tensors' bytes begin
---@return integer size of the file
local function read_header(path)
  local file <close> = errors.check(io.open(path, "rb"))
  local _, size = core.file_kind(path)
  local prefix = file:read(9) or ""
  local length = #prefix == 9 and prefix:sub(9) == "{" and string.unpack("<i8", prefix)
  if prefix == "version h" then
    errors.raise("%s is a Git LFS pointer, not the weights: run `git lfs pull`", path)
  elseif not length or length < 2 or length > MAX_HEADER_BYTES then
    errors.raise("%s is damaged, or is not a safetensors file", path)
  elseif 8 + length > size then
    errors.raise("%s is cut short: it ends within its header", path)
  end
  return json.decode("{" .. file:read(length - 1), path), 8 + length, size or 0
end

---Reads and checks the header alone.
---@param path string
---@return table<string, npp.StoredTensor>
function safetensors.index(path)
  local _, _, modified = core.file_kind(path)
  local header, start, size = read_header(path)
  header.__metadata__ = nil
  local index, in_order = {}, {}
  for name, entry in pairs(header) do
    if not is_consistent(entry) then
      errors.raise("%s is damaged: the type, shape and offsets of '%s' disagree", path, name)
    end
    local first, last = table.unpack(entry.data_offsets)
    if last > size - start then
      errors.raise("%s is cut short: '%s' lies past its %d bytes", path, name, size)
    end
    index[name] = {
      name = name,
      path = path,
      modified = modified,
      dtype = DTYPES[entry.dtype] or entry.dtype,
      shape = entry.shape,
      offset = start + first,
      bytes = last - first,
    }
    in_order[#in_order + 1] = index[name].bytes > 0 and index[name] or nil
  end
  table.sort(in_order, function(a, b)
    return a.offset < b.offset
  end)
  for _, stored in ipairs(in_order) do
    if stored.offset ~= start then
      errors.raise("%s is damaged: '%s' does not follow the tensor before it", path, stored.name)
    end
    start = start + stored.bytes
  end
  if start ~= size then
    errors.raise("%s is damaged: %d bytes belong to no tensor", path, size - start)
  end
  return index
end

---@param stored npp.StoredTensor
---@param tensor npp.Tensor of its type and shape
function safetensors.read_into(stored, tensor)
  if not stored.path then
    errors.raise "this model was loaded with weights = false, so it can only be planned"
  elseif select(3, core.file_kind(stored.path)) ~= stored.modified then
    errors.raise("%s has changed since its header was read; load it again", stored.path)
  end
  tensor:allocate():storage():read_file(stored.path, stored.offset)
end

---@param stored npp.StoredTensor
---@param device string
---@return npp.Tensor
function safetensors.read(stored, device)
  if not WIDTHS[stored.dtype:upper()] then
    errors.raise("%s: '%s' is %s, which cannot be read", stored.path, stored.name, stored.dtype)
  end
  local tensor = Tensor.declare(device, stored.dtype, stored.shape)
  local _ <close> = scope.on_exit(function(problem)
    if problem then
      tensor:close()
    end
  end)
  safetensors.read_into(stored, tensor)
  return tensor
end

---Reads every tensor of a file.
---@param path string
---@param device? string
---@return table<string, npp.Tensor>
function safetensors.load(path, device)
  path = options.value("safetensors.load: the path", path, options.PATH)
  device = devices.name(device or devices.default()[1])
  local tensors = {}
  for name, stored in pairs(safetensors.index(path)) do
    core.check_interrupt()
    tensors[name] = safetensors.read(stored, device)
  end
  return tensors
end

---@class npp.Storable
---@field dtype string
---@field shape npp.Shape
---@field bytes fun(self): string

---Writes a file, holding one tensor's bytes at a time.
---@param path string
---@param tensors table<string, npp.Storable|npp.Tensor>
function safetensors.write(path, tensors)
  local names, header, offset = errors.names(tensors), { __metadata__ = { format = "pt" } }, 0
  for _, name in ipairs(names) do
    local tensor = tensors[name]
    local span = { offset, offset + core.size_of(tensor.dtype, tensor.shape) }
    header[name] = { dtype = tensor.dtype:upper(), shape = tensor.shape, data_offsets = span }
    offset = span[2]
  end
  local text = json.encode(header)
  files.write(path, function(write)
    write(string.pack("<s8", text .. (" "):rep(-#text % 8)))
    for _, name in ipairs(names) do
      write(tensors[name]:bytes())
    end
  end)
end

---@param path string
---@param tensors table<string, npp.Tensor>
function safetensors.save(path, tensors)
  path = options.value("safetensors.save: the path", path, options.PATH)
  options.value("safetensors.save: the tensors", tensors, { "table", required = true })
  for name, tensor in pairs(tensors) do
    if type(name) ~= "string" or not Tensor.is(tensor) or not WIDTHS[tensor.dtype:upper()] then
      errors.raise("safetensors.save: %s must name a float or integer tensor", errors.show(name))
    end
  end
  safetensors.write(path, tensors)
end

return safetensors
