; y += a * x. Each thread takes one vector; n is a multiple of its width.
define ptx_kernel void @saxpy(i32 %n, float %a, ptr addrspace(1) %x, ptr addrspace(1) %y) {
  %group = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %local = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %first = mul i32 %group, ${BLOCK}
  %thread = add i32 %first, %local
  %i = mul i32 %thread, ${WIDTH}
  %inside = icmp ult i32 %i, %n
  br i1 %inside, label %work, label %done
work:
  %px = getelementptr float, ptr addrspace(1) %x, i32 %i
  %py = getelementptr float, ptr addrspace(1) %y, i32 %i
  %vx = load <${WIDTH} x float>, ptr addrspace(1) %px, align ${4 * WIDTH}
  %vy = load <${WIDTH} x float>, ptr addrspace(1) %py, align ${4 * WIDTH}
  %one = insertelement <1 x float> poison, float %a, i32 0
  %va = shufflevector <1 x float> %one, <1 x float> poison, <${WIDTH} x i32> zeroinitializer
  %product = fmul contract <${WIDTH} x float> %va, %vx
  %sum = fadd contract <${WIDTH} x float> %product, %vy
  store <${WIDTH} x float> %sum, ptr addrspace(1) %py, align ${4 * WIDTH}
  br label %done
done:
  ret void
}
