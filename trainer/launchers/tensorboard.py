"""TensorBoard for runs on S3: `python -m trainer.launchers.tensorboard --logdir=s3://BUCKET/RUN`.

Where TensorFlow is installed, TensorBoard reads through it, and so cannot open S3. This has it use
its own reader, which can. It takes TensorBoard's flags.
"""

import sys
import types

if __name__ == "__main__":
    sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")
    from tensorboard import main

    main.run_main()
