// softmax(q k^T / sqrt(128)) v in f16, for 32 heads of 128 over a sequence of 2048.
#query = affine_map<(head, m, d, k, n) -> (head, m, d)>
#key = affine_map<(head, m, d, k, n) -> (head, k, d)>
#value = affine_map<(head, m, d, k, n) -> (head, k, n)>
#scale = affine_map<(head, m, d, k, n) -> ()>
#out = affine_map<(head, m, d, k, n) -> (head, m, n)>
!heads = tensor<32x2048x128xf16>
func.func @main_graph(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %scale = arith.constant 0.08838834764 : f16
  %e = tensor.empty() : !heads
  %y = iree_linalg_ext.attention <indexing_maps = [#query, #key, #value, #scale, #out]>
      ins(%q, %k, %v, %scale : !heads, !heads, !heads, f16) outs(%e : !heads) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !heads
  return %y : !heads
}
