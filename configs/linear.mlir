// y = f16(x @ w, summed in f32) + bias. D, the number of rows, is dynamic.
func.func @main_graph(%x: tensor<?x3584xf16>, %w: tensor<3584x3584xf16>,
                      %bias: tensor<3584xf16>) -> tensor<?x3584xf16> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %d = tensor.dim %x, %c0 : tensor<?x3584xf16>
  %e32 = tensor.empty(%d) : tensor<?x3584xf32>
  %acc = linalg.fill ins(%zero : f32) outs(%e32 : tensor<?x3584xf32>) -> tensor<?x3584xf32>
  %sum = linalg.matmul ins(%x, %w : tensor<?x3584xf16>, tensor<3584x3584xf16>)
                       outs(%acc : tensor<?x3584xf32>) -> tensor<?x3584xf32>
  %e16 = tensor.empty(%d) : tensor<?x3584xf16>
  %y = linalg.generic {
      indexing_maps = [affine_map<(m, n) -> (m, n)>, affine_map<(m, n) -> (n)>,
                       affine_map<(m, n) -> (m, n)>],
      iterator_types = ["parallel", "parallel"]}
      ins(%sum, %bias : tensor<?x3584xf32>, tensor<3584xf16>) outs(%e16 : tensor<?x3584xf16>) {
  ^bb0(%s: f32, %b: f16, %out: f16):
    %h = arith.truncf %s : f32 to f16
    %r = arith.addf %h, %b : f16
    linalg.yield %r : f16
  } -> tensor<?x3584xf16>
  return %y : tensor<?x3584xf16>
}
