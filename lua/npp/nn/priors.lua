-- Jukebox's priors: a stack of factored attention over codes, and what it is told beside them.
local Grid = require "npp.nn.grid"
local activations = require "npp.nn.activations"
local errors = require "npp.errors"
local factored = require "npp.nn.factored"
local fused = require "npp.nn.fused"
local ops = require "npp.ops"
local streams = require "npp.nn.streams"
local timing = require "npp.audio.timing"
local waves = require "npp.nn.waves"

local priors = {}

local EPSILON = 1e-5
local USUAL = { [0] = "line", "column", "previous" }

---The kind of each layer's attention, from 0, by `attention_pattern`.
---@type table<string, fun(layer: integer): string>
priors.PATTERNS = {
  full_dense_attention = function()
    return "dense"
  end,
  raw_column_previous_row_attention = function(layer)
    return USUAL[layer % 3]
  end,
  enc_dec_with_lyrics = function(layer)
    return layer % 16 ~= 15 and USUAL[layer % 3] or layer % 3 == 2 and "dense" or "prime"
  end,
  large_separated_enc_dec_w_lyrics = function(layer)
    local place = layer % 79 - 9
    return place < 0 and USUAL[place % 3] or place % 10 == 9 and "cross" or USUAL[place % 10 % 3]
  end,
}

---@param unit npp.Unit
---@param name string
---@param inputs integer
---@param outputs integer
---@param dropout? number
---@return npp.Linear
local function linear(unit, name, inputs, outputs, dropout)
  return unit:linear(name, inputs, outputs, { bias = true, transposed = true, dropout = dropout })
end

---@param config table
---@param unit npp.Unit
---@param kind any
---@param factors npp.Factors
local function block(config, unit, kind, factors)
  local width, dropout = config.hidden_size, config.resid_dropout
  local narrow = math.floor(config.attention_multiplier * width)
  local inner, is_cross = math.floor(config.mlp_multiplier * width), kind == "cross"
  if narrow < 1 or inner < 1 or narrow % config.n_heads ~= 0 then
    errors.raise "'n_heads' must divide 'attention_multiplier' * 'hidden_size', and no width be 0"
  elseif is_cross and not factors.others then
    errors.raise "this 'attention_pattern' needs the lyrics' own encoder"
  end
  local first_norm = unit:layer_norm("layer_norm_0", width, EPSILON)
  local c_attn = linear(unit, "attn.c_attn", width, is_cross and narrow or 3 * narrow)
  local c_enc_kv = is_cross and linear(unit, "attn.c_enc_kv", width, 2 * narrow)
  local attend = factored.attention(unit, "attn", kind, factors, {
    heads = config.n_heads,
    head_size = narrow // config.n_heads,
    dropout = config.attn_dropout,
  })
  local out = linear(unit, "attn.c_proj", narrow, width, dropout)
  local second_norm = unit:layer_norm("layer_norm_1", width, EPSILON)
  local up, down =
    linear(unit, "mlp.c_fc", width, inner), linear(unit, "mlp.c_proj", inner, width, dropout)
  function unit.forward(state)
    local x = state.hidden
    local q = c_attn(first_norm(x))
    local k, v
    if c_enc_kv then
      local both = c_enc_kv(state.lyrics)
      k, v = both:columns(1, narrow), both:columns(narrow + 1, narrow)
    else
      q, k, v = fused.thirds(q, 1)
    end
    local y = out(attend(q, k, v), { residual = x })
    y = down(activations.apply(config.act_fn, up(second_norm(y))), { residual = y })
    state.hidden = config.attn_res_scale and x + (y - x) / config.num_layers or y
  end
end

---Each token reads the one before it. The first reads `state.start`, or else a learnt vector.
---@param config table
---@param net npp.Net
---@param path string
---@param vocabulary integer
---@param factors table npp.Factors, less what follows from the config
---@param has_start boolean
---@return npp.Embedding
local function stack(config, net, path, vocabulary, factors, has_start)
  local stream, width = factors.stream, config.hidden_size
  local field = stream == "tokens" and "input_ids" or "lyric_ids"
  factors.block = factors.longest // config.blocks
  factors.prime = (config.nb_relevant_lyric_tokens // config.blocks + 1) * config.blocks
  errors.check(factors.block > 0, "'blocks' is more than a row has tokens")
  local start = not has_start and net:unit(path .. ".start_token")
  if start then
    local token = start:parameter("", { 1, width })
    function start.forward(state, pass)
      local index = pass:each("starts of " .. stream, stream, function(_, item)
        return item == 1 and 0 or -1
      end)
      state.start = ops.apply("gather", { token(), index }, { dtype = "f32" })
    end
  end
  local first, second = net:unit(path .. ".embed_tokens"), net:unit(path .. ".pos_emb")
  local tokens, drop =
    first:embedding("", vocabulary, width), first:dropout("dropout", config.emb_dropout)
  function first.forward(state, pass)
    local ids = pass:each("earlier " .. field, stream, function(part, item)
      return part.row[field][item - 1] or -1
    end)
    state.hidden, state.start = drop(tokens(ids, state.start)), nil
  end
  local positions = second:parameter("pos_emb", { factors.longest, width })
  local drop_position = second:dropout("dropout", config.emb_dropout)
  function second.forward(state, pass)
    local own = ops.apply("gather", { positions(), pass:positions(0, stream) }, { dtype = "f32" })
    local x = state.hidden + drop_position(own)
    state.hidden = state.condition and x + state.condition or x
  end
  for layer = 0, config.num_layers - 1 do
    local unit = net:unit(path .. ".transformer._attn_mods." .. layer)
    block(config, unit, priors.PATTERNS[config.attention_pattern](layer), factors)
  end
  return tokens
end

---Leaves `state.lyrics`, and the log-probability of each character.
---@param music npp.Music
---@param net npp.Net
---@param path string
local function lyrics_encoder(music, net, path)
  local config, own = music.prior, music.prior.encoder_config
  local function length()
    return music.lyrics
  end
  net.streams.lyrics = { length = length }
  local factors = { stream = "lyrics", length = length, longest = music.lyrics }
  stack(own, net, path, config.lyric_vocab_size, factors, false)
  net:layer(path .. ".proj_in", function(unit)
    return linear(unit, "", own.hidden_size, config.hidden_size)
  end)
  net:layer(path .. ".final_layer_norm", function(unit)
    return unit:layer_norm("", config.hidden_size, EPSILON)
  end)
  local unit = net:unit(path .. ".lm_head")
  local head = unit:linear("", config.hidden_size, config.lyric_vocab_size)
  head.weight.quantizable = false
  function unit.forward(state, pass)
    state.lyrics, state.hidden = state.hidden, nil
    state.lyric_logprobs = head:logprobs(state.lyrics, pass:ids("lyric_ids", "lyrics"))
  end
end

---Leaves in `state.condition` what the coarser codes say at each token.
---@param music npp.Music
---@param net npp.Net
---@param path string
local function conditioner(music, net, path)
  local config, first = music.prior, net:unit(path .. ".embed_tokens")
  local coarse = Grid.new(net, function(part)
    return 1, #part.row.coarse_ids
  end, { is_line = true })
  local codes = first:embedding("", config.music_vocab_size, config.hidden_size)
  function first.forward(state, pass)
    state.hidden = codes(pass:ids("coarse_ids", coarse.name))
  end
  local fine = waves.upsampler(config, net, path .. ".upsampler", coarse, music.level).name
  local last = net:unit(path .. ".layer_norm")
  local norm = last:layer_norm("", config.hidden_size, EPSILON)
  function last.forward(state, pass)
    local index = streams.input(pass, "points of tokens", { "tokens" }, function(part, starts, list)
      for token = 1, part.last do
        list[#list + 1] = token > music.lead and starts[fine] + token - music.lead - 1 or -1
      end
    end)
    state.condition, state.hidden = norm(state.hidden, "f32"):gather(index), nil
  end
end

---Leaves the artist and the genres in `state.start`, and at the top level the time in the song in
---`state.condition`.
---@param music npp.Music
---@param net npp.Net
---@param path string
local function metadata(music, net, path)
  local function table_of(name, count, use)
    local unit = net:unit(path .. "." .. name)
    local embedding = unit:embedding("", count, music.prior.hidden_size)
    function unit.forward(state, pass)
      use(embedding, state, pass)
    end
  end
  table_of("artist_emb", music.artists, function(artists, state, pass)
    state.start = artists(pass:each("artists", "tokens", function(part, token)
      return token == 1 and part.row.metadata_ids[4] or -1
    end))
  end)
  net.streams.genres = streams.derived(function()
    return net.config.max_nb_genres
  end)
  table_of("bow_genre_emb", music.genres, function(genres, state, pass)
    local ids = pass:each("genre_ids", "genres", function(part, item)
      return part.row.metadata_ids[4 + item] or -1
    end)
    local firsts = pass:each("tokens of genres", "genres", function(_, _, before)
      return before
    end)
    state.start = streams.add_at(state.start, genres(ids), firsts)
  end)
  for _, name in ipairs(music.level == 0 and timing.SIGNALS or {}) do
    table_of(name .. "_emb.emb", net.config.timing_dims, function(clock, state, pass)
      local bins = pass:each(name, "tokens", function(part, token)
        return token > music.lead and timing.bin(net, name, part.row, token - music.lead) or -1
      end)
      state.condition = clock(bins, state.condition)
    end)
  end
end

---@param music npp.Music
---@param net npp.Net
function priors.build(music, net)
  local config, path = music.prior, "priors." .. music.level
  local has_encoder, has_metadata = music.lyrics > music.lead, net.config.metadata_conditioning
  if has_encoder then
    lyrics_encoder(music, net, path .. ".encoder")
  end
  if music.level > 0 then
    conditioner(music, net, path .. ".conditioner_blocks")
  end
  if has_metadata then
    metadata(music, net, path .. ".metadata_embedding")
  end
  local function length(part)
    return part.last
  end
  net.streams.scored = streams.derived(function(part)
    return part.last + music.lyrics - music.lead
  end)
  local factors = { stream = "tokens", length = length, longest = music.lead + config.n_ctx }
  factors.others = has_encoder and music.lyrics or nil
  local vocabulary = music.shift + config.music_vocab_size
  net.embedding = stack(config, net, path .. ".prior", vocabulary, factors, has_metadata)
  net:limit_length(config.n_ctx, "n_ctx")
  net:lm_head(path .. ".prior.fc_proj_out", net.embedding, false)
  if not config.merged_decoder then -- the head starts as the embedding, and files hold both
    net.head.weight.aliases = { net.embedding.weight.name }
    function net.head.unit.forward(state)
      state.hidden = state.condition and state.hidden + state.condition or state.hidden
    end
  end
end

return priors
