// y[i] = x[i] != 0. D, the length, is dynamic. Each i1 result takes one byte.
func.func @main_graph(%x: tensor<?xi64>) -> tensor<?xi1> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0 : i64
  %d = tensor.dim %x, %c0 : tensor<?xi64>
  %e = tensor.empty(%d) : tensor<?xi1>
  %y = linalg.generic {
      indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],
      iterator_types = ["parallel"]}
      ins(%x : tensor<?xi64>) outs(%e : tensor<?xi1>) {
  ^bb0(%v: i64, %out: i1):
    %r = arith.cmpi ne, %v, %zero : i64
    linalg.yield %r : i1
  } -> tensor<?xi1>
  return %y : tensor<?xi1>
}
