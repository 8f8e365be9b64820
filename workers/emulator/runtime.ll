; The emulator's runtime. Each GPU thread is a fibre with its own stack, which runs until it
; reaches a barrier, an exchange within its subgroup, or its end. machine.py sets the globals.

declare i32 @getcontext(ptr)
declare i32 @setcontext(ptr)
declare void @makecontext(ptr, ptr, i32, ...)
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32) noreturn

%jump = type [64 x i64]
%region = type {i64, i64, i64} ; first address, address past the end, whether it may be written
%copy = type {ptr, ptr, i64, i64} ; target, source, bytes, group

@emu.entry = global ptr null ; calls the kernel with @emu.args
@emu.args = global [128 x i64] zeroinitializer
@emu.size = global [3 x i64] zeroinitializer
@emu.group = global [3 x i64] zeroinitializer
@emu.grid = global [3 x i64] zeroinitializer
@emu.threads = global i64 0
@emu.wave = global i64 0
@emu.stacks = global i64 0
@emu.stack_bytes = global i64 0
@emu.regions = global [65 x %region] zeroinitializer ; ends at a region that starts at 0
@emu.shared = global [262144 x i8] zeroinitializer, align 262144 ; Low bits give the byte.
@emu.shared_bytes = global i64 0
@emu.accesses = global i64 0
; The first threads' accesses, while there is room: line, thread, address, bytes, whether written.
@emu.log_threads = global i64 0
@emu.log = global ptr null
@emu.log_room = global i64 0
@emu.logged = global i64 0
@emu.fault = global [4 x i64] zeroinitializer ; kind, line, address, thread
@emu.requests = global [1024 x [272 x i64]] zeroinitializer ; the operands of inline PTX

@thread = internal global i64 0
@line = internal global i64 0
; Where each thread waits. 0: not started. 1: ended. n: the barrier on line n. -n: the exchange.
@emu.state = global [1024 x i64] zeroinitializer
@jumps = internal global [1024 x %jump] zeroinitializer, align 16
@scheduler = internal global %jump zeroinitializer, align 16
@context = internal global [1024 x i64] zeroinitializer, align 16
; A stamp is @epoch plus a thread's number, or plus 2047 for several threads.
@epoch = internal global i64 0
@writer = internal global [262144 x i64] zeroinitializer
@reader = internal global [262144 x i64] zeroinitializer
; Exchanges alternate between two mailboxes, so a fast lane cannot overwrite what a slow one needs.
@turn = internal global [1024 x i64] zeroinitializer
@mail = internal global [2048 x i64] zeroinitializer, align 64
; Each thread's ring of asynchronous copies.
@copies = internal global [1024 x [256 x %copy]] zeroinitializer
@started = internal global [1024 x i64] zeroinitializer
@landed = internal global [1024 x i64] zeroinitializer
@committed = internal global [1024 x i64] zeroinitializer

define internal i64 @get(ptr %array, i64 %i) alwaysinline {
  %p = getelementptr i64, ptr %array, i64 %i
  %v = load i64, ptr %p
  ret i64 %v
}

define internal void @put(ptr %array, i64 %i, i64 %v) alwaysinline {
  %p = getelementptr i64, ptr %array, i64 %i
  store i64 %v, ptr %p
  ret void
}

; Fibres

define internal void @wait(i64 %where) noinline {
  %t = load i64, ptr @thread
  call void @put(ptr @emu.state, i64 %t, i64 %where)
  %mine = getelementptr %jump, ptr @jumps, i64 %t
  %resumed = call i32 @_setjmp(ptr %mine) returns_twice
  %leaving = icmp eq i32 %resumed, 0
  br i1 %leaving, label %leave, label %back
leave:
  call void @_longjmp(ptr @scheduler, i32 1)
  unreachable
back:
  ret void
}

define internal void @fibre() noinline {
  %entry = load ptr, ptr @emu.entry
  call void %entry()
  call void @wait(i64 1)
  unreachable
}

define internal void @resume(i64 %t) noinline {
  store i64 %t, ptr @thread
  %returned = call i32 @_setjmp(ptr @scheduler) returns_twice
  %leaving = icmp eq i32 %returned, 0
  br i1 %leaving, label %leave, label %back
leave:
  %where = call i64 @get(ptr @emu.state, i64 %t)
  %new = icmp eq i64 %where, 0
  br i1 %new, label %start, label %continue
start:
  call i32 @getcontext(ptr @context)
  %stacks = load i64, ptr @emu.stacks
  %bytes = load i64, ptr @emu.stack_bytes
  %offset = mul i64 %t, %bytes
  %stack = add i64 %stacks, %offset
  call void @put(ptr @context, i64 2, i64 %stack) ; uc_stack.ss_sp, on x86-64 and AArch64
  call void @put(ptr @context, i64 4, i64 %bytes) ; uc_stack.ss_size
  call void (ptr, ptr, i32, ...) @makecontext(ptr @context, ptr @fibre, i32 0)
  call i32 @setcontext(ptr @context)
  unreachable
continue:
  %theirs = getelementptr %jump, ptr @jumps, i64 %t
  call void @_longjmp(ptr %theirs, i32 1)
  unreachable
back:
  ret void
}

define internal void @note(i64 %kind, i64 %line, i64 %address, i64 %t) {
  call void @put(ptr @emu.fault, i64 0, i64 %kind)
  call void @put(ptr @emu.fault, i64 1, i64 %line)
  call void @put(ptr @emu.fault, i64 2, i64 %address)
  call void @put(ptr @emu.fault, i64 3, i64 %t)
  ret void
}

define internal void @fail(i64 %kind, i64 %line, i64 %address) noinline noreturn cold {
  %t = load i64, ptr @thread
  call void @note(i64 %kind, i64 %line, i64 %address, i64 %t)
  call void @wait(i64 1)
  unreachable
}

; Runs the subgroup that starts at thread %first to a barrier or to its end. False on a fault.
define internal i1 @run_subgroup(i64 %first) {
entry:
  %wave = load i64, ptr @emu.wave
  %threads = load i64, ptr @emu.threads
  %full = add i64 %first, %wave
  %end = call i64 @llvm.umin.i64(i64 %full, i64 %threads)
  br label %lane
lane:
  %t = phi i64 [%first, %entry], [%next, %agreed], [%first, %stopped]
  call void @resume(i64 %t)
  %fault = load i64, ptr @emu.fault
  %healthy = icmp eq i64 %fault, 0
  br i1 %healthy, label %compare, label %done
compare:
  %mine = call i64 @get(ptr @emu.state, i64 %t)
  %leaders = call i64 @get(ptr @emu.state, i64 %first)
  %same = icmp eq i64 %mine, %leaders
  br i1 %same, label %agreed, label %diverged
diverged:
  call void @note(i64 5, i64 %leaders, i64 %mine, i64 %t)
  ret i1 false
agreed:
  %next = add i64 %t, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %lane, label %stopped
stopped:
  %exchange = icmp slt i64 %mine, 0
  br i1 %exchange, label %lane, label %done
done:
  ret i1 %healthy
}

define void @emu.reset_threads() {
  call void @llvm.memset.p0.i64(ptr @emu.state, i8 0, i64 8192, i1 false)
  call void @llvm.memset.p0.i64(ptr @turn, i8 0, i64 8192, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr @landed, ptr @started, i64 8192, i1 false)
  ret void
}

define internal void @next_epoch() alwaysinline {
  %epoch = load i64, ptr @epoch
  %later = add i64 %epoch, 2048
  store i64 %later, ptr @epoch
  ret void
}

; For scheduler.py: runs each lane of %mask, from thread %first on, until it waits or faults.
define void @emu.run_lanes(i64 %first, i64 %mask) {
entry:
  call void @next_epoch()
  br label %lane
lane:
  %left = phi i64 [%mask, %entry], [%rest, %lane]
  %number = call i64 @llvm.cttz.i64(i64 %left, i1 true)
  %t = add i64 %first, %number
  call void @resume(i64 %t)
  %lower = sub i64 %left, 1
  %rest = and i64 %left, %lower
  %fault = load i64, ptr @emu.fault
  %healthy = icmp eq i64 %fault, 0
  %some = icmp ne i64 %rest, 0
  %more = and i1 %healthy, %some
  br i1 %more, label %lane, label %done
done:
  ret void
}

define void @emu.run_workgroup() {
entry:
  call void @emu.reset_threads()
  %shared = load i64, ptr @emu.shared_bytes
  call void @llvm.memset.p0.i64(ptr @emu.shared, i8 -1, i64 %shared, i1 false) ; reads as NaN
  %wave = load i64, ptr @emu.wave
  %threads = load i64, ptr @emu.threads
  br label %phase
phase:
  call void @next_epoch()
  br label %subgroup
subgroup:
  %first = phi i64 [0, %phase], [%next, %agreed]
  %healthy = call i1 @run_subgroup(i64 %first)
  br i1 %healthy, label %compare, label %done
compare:
  %mine = call i64 @get(ptr @emu.state, i64 %first)
  %leaders = load i64, ptr @emu.state
  %same = icmp eq i64 %mine, %leaders
  br i1 %same, label %agreed, label %diverged
diverged:
  call void @note(i64 5, i64 %leaders, i64 %mine, i64 %first)
  br label %done
agreed:
  %next = add i64 %first, %wave
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %subgroup, label %met
met:
  %ended = icmp eq i64 %mine, 1
  br i1 %ended, label %done, label %phase
done:
  ret void
}

; Checks, called before each access

define internal i64 @aligned_address(ptr %p, i64 %bytes, i64 %align, i64 %write, i64 %line)
    alwaysinline {
  %count = load i64, ptr @emu.accesses
  %counted = add i64 %count, 1
  store i64 %counted, ptr @emu.accesses
  %address = ptrtoint ptr %p to i64
  %mask = sub i64 %align, 1
  %rest = and i64 %address, %mask
  %aligned = icmp eq i64 %rest, 0
  br i1 %aligned, label %good, label %bad
bad:
  call void @fail(i64 1, i64 %line, i64 %address)
  unreachable
good:
  %n = load i64, ptr @emu.logged
  %room = load i64, ptr @emu.log_room
  %t = load i64, ptr @thread
  %followed = load i64, ptr @emu.log_threads
  %fits = icmp ult i64 %n, %room
  %first = icmp ult i64 %t, %followed
  %real = icmp sgt i64 %line, 0
  %wanted = and i1 %first, %real
  %logs = and i1 %fits, %wanted
  br i1 %logs, label %log, label %done
log:
  %base = load ptr, ptr @emu.log
  %row = getelementptr [5 x i64], ptr %base, i64 %n
  call void @put(ptr %row, i64 0, i64 %line)
  call void @put(ptr %row, i64 1, i64 %t)
  call void @put(ptr %row, i64 2, i64 %address)
  call void @put(ptr %row, i64 3, i64 %bytes)
  call void @put(ptr %row, i64 4, i64 %write)
  %n1 = add i64 %n, 1
  store i64 %n1, ptr @emu.logged
  br label %done
done:
  ret i64 %address
}

define void @emu.touch_global(ptr %p, i64 %bytes, i64 %align, i64 %write, i64 %line) {
entry:
  %address = call i64 @aligned_address(ptr %p, i64 %bytes, i64 %align, i64 %write, i64 %line)
  %end = add i64 %address, %bytes
  br label %search
search:
  %i = phi i64 [0, %entry], [%next, %test]
  %region = getelementptr %region, ptr @emu.regions, i64 %i
  %low = load i64, ptr %region
  %exhausted = icmp eq i64 %low, 0
  br i1 %exhausted, label %outside, label %test
test:
  %high = call i64 @get(ptr %region, i64 1)
  %writable = call i64 @get(ptr %region, i64 2)
  %after = icmp uge i64 %address, %low
  %before = icmp ule i64 %end, %high
  %allowed = icmp ule i64 %write, %writable
  %inside = and i1 %after, %before
  %legal = and i1 %inside, %allowed
  %next = add i64 %i, 1
  br i1 %legal, label %good, label %search
outside:
  call void @fail(i64 2, i64 %line, i64 %address)
  unreachable
good:
  ret void
}

define internal i1 @by_another(i64 %seen, i64 %epoch, i64 %stamp) alwaysinline {
  %recent = icmp uge i64 %seen, %epoch
  %other = icmp ne i64 %seen, %stamp
  %both = and i1 %recent, %other
  ret i1 %both
}

; Between two barriers, a byte that one thread writes belongs to that thread alone.
define void @emu.touch_shared(ptr %p, i64 %bytes, i64 %align, i64 %write, i64 %line) {
entry:
  %address = call i64 @aligned_address(ptr %p, i64 %bytes, i64 %align, i64 %write, i64 %line)
  %first = sub i64 %address, ptrtoint (ptr @emu.shared to i64)
  %end = add i64 %first, %bytes
  %size = load i64, ptr @emu.shared_bytes
  %starts = icmp ult i64 %first, %size
  %ends = icmp ule i64 %end, %size
  %inside = and i1 %starts, %ends
  %epoch = load i64, ptr @epoch
  %t = load i64, ptr @thread
  %stamp = add i64 %epoch, %t
  %several = add i64 %epoch, 2047
  %writing = icmp ne i64 %write, 0
  %book = select i1 %writing, ptr @writer, ptr @reader
  br i1 %inside, label %byte, label %outside
outside:
  call void @fail(i64 3, i64 %line, i64 %first)
  unreachable
byte:
  %i = phi i64 [%first, %entry], [%next, %claim]
  %writer = call i64 @get(ptr @writer, i64 %i)
  %reader = call i64 @get(ptr @reader, i64 %i)
  %written = call i1 @by_another(i64 %writer, i64 %epoch, i64 %stamp)
  %read = call i1 @by_another(i64 %reader, i64 %epoch, i64 %stamp)
  %overwrites = and i1 %read, %writing
  %race = or i1 %written, %overwrites
  br i1 %race, label %raced, label %claim
raced:
  call void @fail(i64 4, i64 %line, i64 %i)
  unreachable
claim:
  %owner = select i1 %read, i64 %several, i64 %stamp
  call void @put(ptr %book, i64 %i, i64 %owner)
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %byte, label %done
done:
  ret void
}

; What the GPUs' intrinsics are made of

define void @emu.at_line(i64 %line) {
  store i64 %line, ptr @line
  ret void
}

define void @emu.barrier() {
  %line = load i64, ptr @line
  call void @wait(i64 %line)
  ret void
}

define ptr @emu.request() {
  %t = load i64, ptr @thread
  %p = getelementptr [272 x i64], ptr @emu.requests, i64 %t
  ret ptr %p
}

define i32 @emu.lane() {
  %t = load i64, ptr @thread
  %wave = load i64, ptr @emu.wave
  %lane = urem i64 %t, %wave
  %short = trunc i64 %lane to i32
  ret i32 %short
}

; The subgroup's mailbox for this exchange. Each lane writes to it, calls @emu.meet, and reads.
define ptr @emu.mailbox() {
  %t = load i64, ptr @thread
  %last = call i64 @get(ptr @turn, i64 %t)
  %box = xor i64 %last, 1024
  call void @put(ptr @turn, i64 %t, i64 %box)
  %p = getelementptr i64, ptr @mail, i64 %box
  ret ptr %p
}

define void @emu.meet() {
  %line = load i64, ptr @line
  %where = sub i64 0, %line
  call void @wait(i64 %where)
  ret void
}

; Offers %word to the subgroup, and returns what lane %source offered.
define i32 @emu.exchange(i32 %word, i32 %source) {
  %box = call ptr @emu.mailbox()
  %lane = call i32 @emu.lane()
  %mine = getelementptr i32, ptr %box, i32 %lane
  store i32 %word, ptr %mine
  call void @emu.meet()
  %wave = load i32, ptr @emu.wave
  %wrapped = urem i32 %source, %wave
  %theirs = getelementptr i32, ptr %box, i32 %wrapped
  %got = load i32, ptr %theirs
  ret i32 %got
}

; Reads 16 bytes of shared memory on behalf of the intrinsic that is running.
define void @emu.read_row(ptr %to, ptr %from) {
  %line = load i64, ptr @line
  call void @emu.touch_shared(ptr %from, i64 16, i64 16, i64 0, i64 %line)
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 16, i1 false)
  ret void
}

; As @emu.read_row, for 8 bytes.
define i64 @emu.read_quad(ptr %from) {
  %line = load i64, ptr @line
  call void @emu.touch_shared(ptr %from, i64 8, i64 8, i64 0, i64 %line)
  %quad = load i64, ptr %from
  ret i64 %quad
}

; An asynchronous copy lands as late as it may. Until then its target holds NaN, and it counts as
; a write both when it starts and when it lands.
define void @emu.start_copy(ptr %to, ptr %from, i32 %bytes) {
entry:
  %line = load i64, ptr @line
  %t = load i64, ptr @thread
  %head = call i64 @get(ptr @started, i64 %t)
  %tail = call i64 @get(ptr @landed, i64 %t)
  %pending = sub i64 %head, %tail
  %room = icmp ult i64 %pending, 256
  br i1 %room, label %claim, label %full
full:
  call void @fail(i64 6, i64 %line, i64 0)
  unreachable
claim:
  call void @emu.touch_shared(ptr %to, i64 16, i64 16, i64 1, i64 %line)
  call void @llvm.memset.p0.i64(ptr %to, i8 -1, i64 16, i1 false)
  %size = zext i32 %bytes to i64
  call void @emu.touch_global(ptr %from, i64 %size, i64 16, i64 0, i64 %line)
  %slot = urem i64 %head, 256
  %copy = getelementptr [256 x %copy], ptr @copies, i64 %t, i64 %slot
  %group = call i64 @get(ptr @committed, i64 %t)
  %c0 = insertvalue %copy poison, ptr %to, 0
  %c1 = insertvalue %copy %c0, ptr %from, 1
  %c2 = insertvalue %copy %c1, i64 %size, 2
  %c3 = insertvalue %copy %c2, i64 %group, 3
  store %copy %c3, ptr %copy
  %next = add i64 %head, 1
  call void @put(ptr @started, i64 %t, i64 %next)
  ret void
}

define void @emu.commit_copies() {
  %t = load i64, ptr @thread
  %groups = call i64 @get(ptr @committed, i64 %t)
  %more = add i64 %groups, 1
  call void @put(ptr @committed, i64 %t, i64 %more)
  ret void
}

define void @emu.await_copies(i32 %newest) {
entry:
  %t = load i64, ptr @thread
  %head = call i64 @get(ptr @started, i64 %t)
  %groups = call i64 @get(ptr @committed, i64 %t)
  %spared = zext i32 %newest to i64
  %due = sub i64 %groups, %spared
  br label %oldest
oldest:
  %tail = call i64 @get(ptr @landed, i64 %t)
  %slot = urem i64 %tail, 256
  %p = getelementptr [256 x %copy], ptr @copies, i64 %t, i64 %slot
  %copy = load %copy, ptr %p
  %group = extractvalue %copy %copy, 3
  %exists = icmp ult i64 %tail, %head
  %old = icmp slt i64 %group, %due
  %lands = and i1 %exists, %old
  br i1 %lands, label %land, label %done
land:
  %to = extractvalue %copy %copy, 0
  %from = extractvalue %copy %copy, 1
  %size = extractvalue %copy %copy, 2
  %line = load i64, ptr @line
  %unlogged = sub i64 0, %line
  call void @emu.touch_shared(ptr %to, i64 16, i64 16, i64 1, i64 %unlogged)
  call void @llvm.memset.p0.i64(ptr %to, i8 0, i64 16, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %size, i1 false)
  %next = add i64 %tail, 1
  call void @put(ptr @landed, i64 %t, i64 %next)
  br label %oldest
done:
  ret void
}

define i32 @emu.thread_id(i64 %axis) {
  %t = load i64, ptr @thread
  %nx = call i64 @get(ptr @emu.size, i64 0)
  %ny = call i64 @get(ptr @emu.size, i64 1)
  %plane = mul i64 %nx, %ny
  %is_x = icmp eq i64 %axis, 0
  %is_y = icmp eq i64 %axis, 1
  %y_or_z = select i1 %is_y, i64 %nx, i64 %plane
  %step = select i1 %is_x, i64 1, i64 %y_or_z
  %steps = udiv i64 %t, %step
  %extent = call i64 @get(ptr @emu.size, i64 %axis)
  %id = urem i64 %steps, %extent
  %short = trunc i64 %id to i32
  ret i32 %short
}

define i32 @emu.read(ptr %array, i64 %axis) {
  %v = call i64 @get(ptr %array, i64 %axis)
  %short = trunc i64 %v to i32
  ret i32 %short
}
