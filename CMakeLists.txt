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

# These are the instruction sets that the compiler can build, with their flags.
include(CheckCXXCompilerFlag)
set(known portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  list(APPEND known avx2 avx512bw avx512)
  set(avx2_flags -mfma -mf16c -mavx2)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # On Windows, GCC uses aligned moves on a stack that it does not align for wide vectors.
    list(APPEND avx2_flags -Wa,-muse-unaligned-vector-move)
  endif()
  set(avxvnni_flags ${avx2_flags} -mavxvnni)
  set(avx512bw_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512vl -mavx512bw)
  set(avx512_flags ${avx512bw_flags} -mavx512vnni)
  check_cxx_compiler_flag(-mavxvnni KNOWS_avxvnni)
  if(KNOWS_avxvnni)
    list(APPEND known avxvnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND known neon)
  set(neon_flags -march=armv8.2-a+dotprod)
endif()

# docs/install.md describes the choices. The answer is not cached, as the build folder may be used
# again with another choice or on another processor.
set(choice "$ENV{FEWBITS_INSTRUCTION_SETS}")
if(NOT choice MATCHES "^(best|supported|all)?$")
  message(FATAL_ERROR "FEWBITS_INSTRUCTION_SETS is '${choice}', but must be best, supported or all.")
endif()
set(chosen ${known})
if(NOT choice STREQUAL "all" AND NOT CMAKE_CROSSCOMPILING)
  try_run(status compiles ${CMAKE_BINARY_DIR} ${CMAKE_SOURCE_DIR}/csrc/print_instruction_sets.cpp
    COMPILE_OUTPUT_VARIABLE log RUN_OUTPUT_VARIABLE chosen)
  if(NOT compiles OR NOT status EQUAL 0)
    message(FATAL_ERROR "The processor's instruction sets could not be detected. Set "
      "FEWBITS_INSTRUCTION_SETS=all to compile every one.\n${log}\n${chosen}")
  endif()
  list(JOIN known "|" pattern)
  list(FILTER chosen INCLUDE REGEX "^(${pattern})$")
  if(NOT choice STREQUAL "supported")
    list(GET chosen 0 chosen)
  endif()
endif()
if(NOT "portable" IN_LIST chosen)
  # The build then still runs on any other processor, though slowly.
  set(portable_flags -Og -DFEWBITS_COMPILE_QUICKLY)
endif()
# Of a function that several sets share, the linker keeps the first copy, which must run anywhere.
list(PREPEND chosen portable)
list(REMOVE_DUPLICATES chosen)
message(STATUS "fewbits compiles the kernels for: ${chosen}")

function(mark_as_compiled name)
  set_property(SOURCE csrc/instruction_sets.cpp APPEND PROPERTY COMPILE_DEFINITIONS FEWBITS_HAS_${name})
endfunction()

file(GLOB kernels CONFIGURE_DEPENDS csrc/kernels/*.cpp)
foreach(name IN LISTS chosen)
  add_library(kernels_${name} OBJECT ${kernels})
  target_include_directories(kernels_${name} PRIVATE csrc)
  target_compile_definitions(kernels_${name} PRIVATE
    FEWBITS_ISA=${name} FEWBITS_SIMD_HEADER="simd/${name}.h")
  # Contraction is off, so that all builds round alike wherever the code does not call fma.
  target_compile_options(kernels_${name} PRIVATE ${optimization}
    -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra ${${name}_flags})
  list(APPEND kernel_objects $<TARGET_OBJECTS:kernels_${name}>)
  mark_as_compiled(${name})
endforeach()

# Gives an instruction set's kernels a matrix unit, if the compiler can build the statement `probe`
# in a function with these attributes.
include(CheckCXXSourceCompiles)
function(add_matrix_unit name instruction_set attributes probe)
  if(NOT TARGET kernels_${instruction_set})
    return()
  endif()
  check_cxx_source_compiles("${attributes} int main() { ${probe}; }" KNOWS_${name})
  if(KNOWS_${name})
    target_compile_definitions(kernels_${instruction_set} PRIVATE FEWBITS_HAS_${name})
    mark_as_compiled(${name})
  endif()
endfunction()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_matrix_unit(amx avx512 "" [[asm("tilerelease")]])
endif()
add_matrix_unit(i8mm neon [[
  #ifdef __clang__
  __attribute__((target("i8mm")))
  #else
  __attribute__((target("arch=armv8.2-a+i8mm")))
  #endif
  ]] [[asm("smmla v0.4s, v0.16b, v0.16b")]])

# Ninja starts the targets in this order, so the short jobs here fill the cores at the end.
file(GLOB bindings CONFIGURE_DEPENDS csrc/bindings/*.cpp)
set(plain_sources csrc/elements.cpp csrc/instruction_sets.cpp csrc/runtime.cpp)
nanobind_add_module(_core NOMINSIZE ${bindings} ${plain_sources} ${kernel_objects})
target_include_directories(_core PRIVATE csrc)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_core PRIVATE OpenMP::OpenMP_CXX)
else()
  find_package(Threads REQUIRED)
  target_link_libraries(_core PRIVATE Threads::Threads)
endif()
# The bindings share most of their templates, so they compile faster as one file.
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(${plain_sources} csrc/bindings/bit_moves.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

install(TARGETS _core LIBRARY DESTINATION fewbits/kernels)
