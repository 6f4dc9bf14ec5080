from denoised.cli import main

main()
