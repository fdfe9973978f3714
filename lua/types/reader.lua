---@meta
-- The part of npp.core that reads checkpoints.
-- luacheck: ignore 241

---@class npp.core
local core = {}

---@class npp.core.Reader
---@field read fun(self, bytes: integer): string
---@field read_into fun(self, tensor: npp.core.Tensor, offset: integer, bytes: integer)
---@field close fun(self)

---@param path string
---@param member string? of the zip archive; nil for the file itself
---@param offset integer
---@return npp.core.Reader
function core.reader(path, member, offset) end

---@param path string
---@return table<string, integer> sizes
function core.zip_members(path) end

---@param bytes string
---@param width integer of an element
---@param shape integer[]
---@param strides integer[] in elements
---@return string dense
function core.gather_strided(bytes, width, shape, strides) end

---@param dtype string
---@param shape npp.Shape
---@return table<string, integer> layout NppQuantLayout, of kernels/dtype.h
function core.quant_layout(dtype, shape) end

---@param dtype string of 4 bits
---@return string values of its 16 codes, as f32
function core.quant_codes(dtype) end
