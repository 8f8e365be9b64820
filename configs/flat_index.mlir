// Flat gather indices: v = (i / cols) * stride + i % cols, and y[i] = v < 0 ? v + wrap : v.
// The length is rows * cols. The dispatch reads no buffer: all it needs arrives as constants.
func.func @main_graph(%rows: i64, %cols: i64, %stride: i64, %wrap: i64) -> tensor<?xi64> {
  %zero = arith.constant 0 : i64
  %n = arith.muli %rows, %cols : i64
  %d = arith.index_cast %n : i64 to index
  %e = tensor.empty(%d) : tensor<?xi64>
  %y = linalg.generic {
      indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      outs(%e : tensor<?xi64>) {
  ^bb0(%out: i64):
    %index = linalg.index 0 : index
    %i = arith.index_cast %index : index to i64
    %row = arith.divsi %i, %cols : i64
    %col = arith.remsi %i, %cols : i64
    %start = arith.muli %row, %stride : i64
    %v = arith.addi %start, %col : i64
    %negative = arith.cmpi slt, %v, %zero : i64
    %wrapped = arith.addi %v, %wrap : i64
    %r = arith.select %negative, %wrapped, %v : i64
    linalg.yield %r : i64
  } -> tensor<?xi64>
  return %y : tensor<?xi64>
}
