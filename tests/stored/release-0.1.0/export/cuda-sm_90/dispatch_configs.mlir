iree_codegen.dispatch_config @main_graph_dispatch_0_softmax_8x64xf32_dispatch_tensor_store workgroup_size = [256, 1, 1] subgroup_size = 32 {
^bb0(%arg0: !hal.device):
  %c1 = arith.constant 1 : index
  iree_codegen.yield %c1, %c1, %c1 : index, index, index
}
