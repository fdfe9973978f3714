-- CLIP's vision tower by itself.
return require "npp.models.clip_tower" "vision"
