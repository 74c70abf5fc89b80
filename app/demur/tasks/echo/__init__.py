"""The echo task: the clips of a study to one aortic stenosis grade."""
