project('consumer', 'c', default_options: ['buildtype=debug', 'c_std=c99'])
executable('example', '../example.c', dependencies: dependency('bnorm'))
