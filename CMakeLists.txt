cmake_minimum_required(VERSION 3.18...3.31)
project(fewbits LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "fewbits needs GCC or Clang: its kernels use their vector types.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
# On Linux the core and torch name the same libgomp, so a process loads one copy. On macOS and
# Windows, torch loads a runtime of its own by its path, and a second one, such as Homebrew's libomp,
# aborts the process. Clang's libomp on Linux would be a second one too. There the core uses its own
# pool of threads.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP COMPONENTS CXX)
endif()

option(FEWBITS_SANITIZE "Build with AddressSanitizer and UBSan, for `make sanitizers`" OFF)
set(optimization -O3)
if(FEWBITS_SANITIZE)
  set(optimization -O0)
  add_compile_options(-fsanitize=address,undefined -g1 -O0)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB bindings CONFIGURE_DEPENDS csrc/bindings/*.cpp)
nanobind_add_module(_core NOMINSIZE ${bindings}
  csrc/elements.cpp csrc/instruction_sets.cpp csrc/runtime.cpp)
target_include_directories(_core PRIVATE csrc)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_core PRIVATE OpenMP::OpenMP_CXX)
else()
  find_package(Threads REQUIRED)
  target_link_libraries(_core PRIVATE Threads::Threads)
endif()

option(FEWBITS_ONLY_THIS_PROCESSOR "Leave out the x86 instruction sets that this one lacks" OFF)
include(CheckCXXSourceRuns)

# Compiles the kernels for one instruction set; the remaining arguments are its compiler flags,
# of which the last names the feature that it is known by.
function(add_instruction_set name)
  if(FEWBITS_ONLY_THIS_PROCESSOR AND name MATCHES "^avx")
    list(GET ARGN -1 last_flag)
    string(REGEX REPLACE "^-m" "" feature ${last_flag})
    check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"${feature}\"); }" RUNS_${name})
    if(NOT RUNS_${name})
      return()
    endif()
  endif()
  add_library(kernels_${name} OBJECT csrc/kernels/kernels.cpp)
  target_include_directories(kernels_${name} PRIVATE csrc)
  target_compile_definitions(kernels_${name} PRIVATE
    FEWBITS_ISA=${name} FEWBITS_SIMD_HEADER="simd/${name}.h")
  # Contraction is off, so that all builds round alike wherever the code does not call fma.
  target_compile_options(kernels_${name} PRIVATE
    ${optimization} -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra ${ARGN})
  target_compile_definitions(_core PRIVATE FEWBITS_HAS_${name})
  target_sources(_core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

# Gives an instruction set's kernels a matrix unit, if the compiler can build the statement `probe`
# in a function with these attributes.
include(CheckCXXSourceCompiles)
function(add_matrix_unit name instruction_set attributes probe)
  check_cxx_source_compiles("${attributes} int main() { ${probe}; }" KNOWS_${name})
  if(KNOWS_${name} AND TARGET kernels_${instruction_set})
    target_compile_definitions(kernels_${instruction_set} PRIVATE FEWBITS_HAS_${name})
    target_compile_definitions(_core PRIVATE FEWBITS_HAS_${name})
  endif()
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mfma -mf16c -mavx2)
  set(avx512_flags -mfma -mf16c -mavx512f -mavx512dq -mavx512vl -mavx512bw)
  add_instruction_set(avx512bw ${avx512_flags})
  add_instruction_set(avx512 ${avx512_flags} -mavx512vnni)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_matrix_unit(amx avx512 "" [[asm("tilerelease")]])
  endif()
  check_cxx_source_compiles("int main() { return __builtin_cpu_supports(\"avxvnni\"); }" KNOWS_AVXVNNI)
  if(KNOWS_AVXVNNI)
    add_instruction_set(avxvnni -mavx2 -mfma -mf16c -mavxvnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
  add_matrix_unit(i8mm neon [[
    #ifdef __clang__
    __attribute__((target("i8mm")))
    #else
    __attribute__((target("arch=armv8.2-a+i8mm")))
    #endif
    ]] [[asm("smmla v0.4s, v0.16b, v0.16b")]])
endif()

install(TARGETS _core LIBRARY DESTINATION fewbits/kernels)
