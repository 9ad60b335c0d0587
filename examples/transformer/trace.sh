#!/bin/sh
# Records every kernel of ./engine into the run `actual`. Further arguments go to `dbgext run`.
# swiglu and add are inlined, which may lose their parameters, so their tensors are named through `model`.
exec dbgext run -o actual --overwrite --step-at forward "$@" \
  --at rmsnorm --in x --shape n --in gain --shape n --out out --shape n \
  --at matmul --in x --shape columns --in w --shape rows,columns --out out --shape rows \
  --at rope --in x --shape n --out x --shape n \
  --at attention --in query --shape n --in keys --shape length,n --in values --shape length,n \
  --out out --shape n \
  --at swiglu --in model.gate --shape model.hidden --in model.up --shape model.hidden \
  --out model.gate --shape model.hidden \
  --at add --in model.x --shape model.dim --in model.update --shape model.dim \
  --out model.x --shape model.dim \
  -- ./engine
