# Checks the instruction sets that an x86-64 machine with AVX2 may lack against the portable kernels.
# On Debian it needs g++-aarch64-linux-gnu, qemu-user and libsimde-dev.
SOURCE := ../../csrc
OUT := ../../build/instruction-sets
FLAGS := -std=c++17 -O1 -ffp-contract=off -pthread -Wno-psabi -I$(SOURCE)
KERNELS := $(wildcard $(SOURCE)/kernels/*.cpp $(SOURCE)/*.h $(SOURCE)/*/*.h $(SOURCE)/*/*/*.h)
DRIVER := check.cpp $(SOURCE)/elements.cpp $(SOURCE)/runtime.cpp
ARM_CXX ?= aarch64-linux-gnu-g++

.PHONY: all
all: $(OUT)/avxvnni $(OUT)/avx512bw $(OUT)/avx512 $(OUT)/neon
	$(OUT)/avxvnni
	$(OUT)/avx512bw
	$(OUT)/avx512
	$(OUT)/avx512 amx
	qemu-aarch64 -cpu cortex-a76 $(OUT)/neon  # This processor lacks i8mm.
	qemu-aarch64 -cpu max $(OUT)/neon i8mm

# The compiler, a namespace, a header, and more flags. SIMDe takes minutes to optimize.
compile = mkdir -p $(OUT) && $(1) $(FLAGS) $(4) -DFEWBITS_ISA=$(2) '-DFEWBITS_SIMD_HEADER="simd/$(3).h"' \
	-r -nostdlib $(filter %.cpp,$^) -o $@

$(OUT)/portable-x86.o: $(KERNELS)
	$(call compile,$(CXX),portable,portable,-DFEWBITS_COMPILE_QUICKLY)
$(OUT)/portable-arm.o: $(KERNELS)
	$(call compile,$(ARM_CXX),portable,portable,-DFEWBITS_COMPILE_QUICKLY)
$(OUT)/neon.o: $(KERNELS)
	$(call compile,$(ARM_CXX),checked,neon,-march=armv8.2-a+dotprod -DFEWBITS_HAS_i8mm)
$(OUT)/avxvnni.o $(OUT)/avx512bw.o $(OUT)/avx512.o: $(OUT)/%.o: $(KERNELS) simde/immintrin.h
	$(call compile,$(CXX),checked,$*,-Isimde -mavx2 -mfma -mf16c -O0 -DFEWBITS_HAS_amx)

$(OUT)/avx512: emulated_amx.cpp
$(OUT)/avxvnni $(OUT)/avx512bw $(OUT)/avx512: %: %.o $(OUT)/portable-x86.o $(DRIVER)
	$(CXX) $(FLAGS) $^ -o $@
$(OUT)/neon: $(OUT)/neon.o $(OUT)/portable-arm.o $(DRIVER)
	$(ARM_CXX) $(FLAGS) -static $^ -o $@
