cc = meson.get_compiler('c')
dtypes = get_option('dtypes')
includes = include_directories('.', '../include')

sleef = dependency('sleef', required: get_option('sleef'))
dependencies = [cc.find_library('m', required: false), sleef]

isa_flags = {}
if host_machine.cpu_family() == 'x86_64'
  isa_flags += {'avx2': ['-mavx2', '-mfma', '-mf16c']}
  isa_flags += {'avx512': ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl', '-mfma', '-mf16c',
                           '-mprefer-vector-width=512']}
elif host_machine.cpu_family() == 'aarch64'
  isa_flags += {'neon': []}
endif

flags = ['-ffp-contract=off', '-fno-math-errno', '-fno-trapping-math', '-DBNORM_BUILDING_SHARED',
         '-DBNORM_VERSION="@0@"'.format(meson.project_version())]
foreach name : dtypes + isa_flags.keys() + (sleef.found() ? ['sleef'] : [])
  flags += '-DBNORM_WITH_' + name.to_upper()
endforeach

tables = []
foreach isa, extra : isa_flags + {'scalar': []}
  foreach dtype : dtypes
    tables += static_library('@0@_@1@'.format(isa, dtype),
      isa == 'scalar' ? 'scalar/kernels.c' : 'vector/kernels.c',
      c_args: flags + extra + ['-DBNORM_TABLE_' + dtype.to_upper()],
      include_directories: [includes, include_directories(isa)],
      dependencies: dependencies, gnu_symbol_visibility: 'hidden', pic: true,
      override_options: ['optimization=3']).extract_all_objects(recursive: false)
  endforeach
endforeach

bnorm = both_libraries('bnorm',
  'backward.c', 'buffers.c', 'cpu.c', 'dispatch.c', 'fold.c', 'forward.c', 'phases.c', 'plan.c',
  'prepared.c', 'run.c', 'status.c', 'validate.c',
  objects: tables, c_args: flags, include_directories: includes, dependencies: dependencies,
  gnu_symbol_visibility: 'hidden', soversion: '0.1', install: true)
install_headers('../include/bnorm.h')
import('pkgconfig').generate(bnorm, description: 'Batch normalization for CPUs')

public = include_directories('../include')
bnorm_dep = declare_dependency(link_with: bnorm.get_shared_lib(), include_directories: public)
bnorm_static_dep = declare_dependency(link_with: bnorm.get_static_lib(),
  include_directories: public, dependencies: dependencies)
